// What every shader starts with. The structs are those of gpu/jobs.hpp.

#extension GL_EXT_buffer_reference2 : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_scalar_block_layout : require
#extension GL_EXT_shader_explicit_arithmetic_types : require

#define Address uint64_t
#define JOB layout(buffer_reference, scalar, buffer_reference_align = 8) restrict readonly buffer

const int GROUP_SIZE = 64;
layout(local_size_x = GROUP_SIZE) in;

layout(push_constant) uniform Push {
  Address job_address, fault_address;
  uint first_group;
  uint two;
};

// A job may be cut into several dispatches.
uint group_number() { return first_group + gl_WorkGroupID.x; }
int thread() { return int(gl_LocalInvocationIndex); }
int64_t invocation_number() { return int64_t(group_number()) * GROUP_SIZE + thread(); }

const int F64 = 0, F32 = 1, F16 = 2, BF16 = 3, I64 = 4, I32 = 5, I16 = 6, I8 = 7, U8 = 8, BOOL = 9;
const int Q8_0 = 10, Q4_0 = 11;

int size_of(int dtype) {
  return dtype == F64 || dtype == I64 ? 8 : dtype == F32 || dtype == I32 ? 4 : dtype < I8 ? 2 : 1;
}

int compute_type(int dtype) { return size_of(dtype) == 8 ? dtype : dtype <= BF16 ? F32 : I32; }

#define POINTER(name, type, size) \
  layout(buffer_reference, scalar, buffer_reference_align = size) buffer name { type value; }
POINTER(Byte, uint8_t, 1);
POINTER(Short, uint16_t, 2);
POINTER(Int, int, 4);
POINTER(Float, float, 4);
POINTER(Long, int64_t, 8);
POINTER(Two, uvec2, 8);
POINTER(Four, uvec4, 16);

uint64_t load_bits(Address at, int size) {
  if (size == 1) return uint64_t(Byte(at).value);
  if (size == 2) return uint64_t(Short(at).value);
  return size == 4 ? uint64_t(uint(Int(at).value)) : uint64_t(Long(at).value);
}

void store_bits(Address at, int size, uint64_t bits) {
  if (size == 1) Byte(at).value = uint8_t(bits);
  if (size == 2) Short(at).value = uint16_t(bits);
  if (size == 4) Int(at).value = int(bits);
  if (size == 8) Long(at).value = int64_t(bits);
}

void move_item(Address from, Address to, int size) {
  if (size == 16) {
    Four(to).value = Four(from).value;
  } else {
    store_bits(to, size, load_bits(from, size));
  }
}

int64_t load_index(Address at, int dtype) {
  return dtype == I32 ? int64_t(Int(at).value) : Long(at).value;
}

struct Divisor {
  uint multiplier;
  uint shift;
};

uint divide(uint number, Divisor divisor) {
  uint high, low;
  umulExtended(number, divisor.multiplier, high, low);
  return (high + number) >> divisor.shift;
}

const int BAD_INDEX = 1, BAD_PAGE = 2, BAD_LENGTH = 3, BAD_OFFSETS = 4, CUT_SHORT = 5, MISFIT = 6;

layout(buffer_reference, scalar, buffer_reference_align = 8) buffer Fault {
  int64_t value, bound;
  int kind;
};

void report(int kind, int64_t value, int64_t bound) {
  Fault fault = Fault(fault_address);
  fault.value = value;
  fault.bound = bound;
  fault.kind = kind;
}

// Older lavapipe allows an invocation 65,535 loop iterations in all, and then silently ends every
// loop after one. A shader that may loop for long calls this last.
void check_loops() {
  uint rounds = 0;
  [[dont_unroll]] while (rounds < two) ++rounds;
  if (rounds != two) report(CUT_SHORT, 0, 0);
}
