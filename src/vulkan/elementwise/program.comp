#version 460
// Runs any expression in one pass. An invocation takes four neighbours of a row through all steps.

#include "tile/job.glsl"
#include "tile/walk.glsl"
#include "tile/convert.glsl"
#include "elementwise/ops.glsl"

layout(constant_id = 2) const int SLOTS = 4;

#ifdef WIDE_WORDS
#define Word uint64_t
#define Values u64vec4
#else
#define Word uint
#define Values uvec4
#endif

const int LOAD = 0, CONSTANT = 1, CAST = 2, CHECKED_CAST = 3, APPLY = 4, STORE = 5;

JOB Step {
  uint8_t kind, op, dtype, from;
  int16_t slot;
  int16_t arguments[3];
  int tensor;
  uint64_t constant;
};
const int STEP_BYTES = 24, STEPS_OFFSET = 184;

JOB Job {
  Walk walk;
  int64_t columns;
  int lanes, word_size, slots, step_count, needs_float64, unused;
  Address long_program;
  int64_t steps[48 * STEP_BYTES / 8];
  Strided tensors[32];
};

Values slots[SLOTS];

Values argument(Step step, int which, Values previous) {
  int slot = int(step.arguments[which]);
  return slot < 0 ? previous : slots[slot];
}

Values load(Strided tensor, int count) {
  Address at = address_in(tensor, 4, 1);
  int size = size_of(tensor.dtype);
  if (tensor.access == ALIGNED && count == 4 && size < 8) {
    if (size == 4) return Values(Four(at).value);
    if (size == 1) return Values(uvec4(Int(at).value) >> uvec4(0, 8, 16, 24) & 0xffu);
    return Values(Two(at).value.xxyy >> uvec4(0, 16, 0, 16) & 0xffffu);
  }
  // Lanes past the edge repeat the last element.
  Values values;
  [[unroll]] for (int i = 0; i < 4; ++i) values[i] = Word(load_bits(at + min(i, count - 1) * tensor.strides[0], size));
  return values;
}

void store(Strided tensor, int count, Values values) {
  Address at = address_in(tensor, 4, 1);
  int size = size_of(tensor.dtype);
  uvec4 low = uvec4(values);
  if (tensor.access != ALIGNED || count < 4 || size == 8) {
    [[unroll]] for (int i = 0; i < 4; ++i) {
      if (i < count) store_bits(at + i * tensor.strides[0], size, uint64_t(values[i]));
    }
  } else if (size == 4) {
    Four(at).value = low;
  } else if (size == 2) {
    Two(at).value = low.xz | low.yw << 16;
  } else {
    Int(at).value = int(low.x | low.y << 8 | low.z << 16 | low.w << 24);
  }
}

void check_fit(uint64_t bits, int from, int dtype) {
  int64_t number = from == I64 ? int64_t(bits) : int64_t(int(bits));
  int64_t count = 1l << 8 * size_of(dtype), lowest = dtype == U8 ? 0l : -count / 2;
  if (number < lowest || number >= lowest + count) report(MISFIT, number, dtype);
}

void main() {
  Job job = Job(job_address);
  if (invocation_number() >= job.walk.count) return;
  locate(job.walk, invocation_number());
  int count = int(min(job.columns - 4 * coordinates[0], 4l));
  Address steps = job.long_program != 0 ? job.long_program : job_address + STEPS_OFFSET;
  Values value = Values(0);
  for (int number = 0; number < job.step_count; ++number) {
    Step step = Step(steps + number * STEP_BYTES);
    int kind = int(step.kind), op = int(step.op), dtype = int(step.dtype), from = int(step.from);
    Values second = argument(step, 1, value), third = argument(step, 2, value);
    value = kind == CONSTANT ? Values(Word(step.constant)) : argument(step, 0, value);
    if (kind == LOAD) value = load(job.tensors[step.tensor], count);
    if (kind == CHECKED_CAST) {
      check_fit(uint64_t(value.x), from, dtype);
      kind = CAST;
    }
    // The lanes rotate through one copy of the long code. A cast is a store and a load.
    [[dont_unroll]] for (int lane = 0; lane < 4 && kind != CONSTANT; ++lane) {
      uint64_t bits = uint64_t(value.x);
      if (kind == APPLY) bits = op != WHERE ? apply(op, from, bits, uint64_t(second.x)) : uint64_t(bits != 0 ? second.x : third.x);
      if (kind == STORE || kind == CAST) bits = narrow(bits, from, dtype);
      if (kind == LOAD || kind == CAST) bits = widen(bits, dtype);
      value = Values(value.yzw, Word(bits));
      second = second.yzwx;
      third = third.yzwx;
    }
    if (kind == STORE) store(job.tensors[step.tensor], count, value);
    if (step.slot >= 0) slots[int(step.slot)] = value;
  }
  check_loops();
}
