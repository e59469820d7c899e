#version 460
// The passes of gpu::TotalsJob. Every atomic has 32 bits.

#ifdef FLOAT_ATOMICS
#extension GL_EXT_shader_atomic_float : require
#endif

#include "tile/job.glsl"
#include "tile/walk.glsl"
#include "tile/convert.glsl"
#include "indexing/reduce.glsl"

JOB Job {
  Walk walk;
  Strided values, table, index, totals, counts;
  int64_t bound;
  int64_t table_stride, totals_stride, counts_stride;
  uint64_t constant;
  Address fault;
  int pass, reduce, has_keys;
};

const int OPEN = 0, JOIN = 1, COUNT = 2;

Job job;

// From a float's bits to an integer of the same order, and back.
uint flip_negative(uint bits) { return int(bits) < 0 ? bits ^ 0x7fffffffu : bits; }

// From an element's bits.
uint64_t total_of(uint64_t element) {
  uint64_t value = widen(element, job.table.dtype);
  if (job.has_keys == 0) return value;
  uint winner = job.reduce == GREATEST ? 0x7fffffffu : 0x80000000u;
  return uint64_t(is_nan(uintBitsToFloat(uint(value))) ? winner : flip_negative(uint(value)));
}

void join(uint64_t value, Address total, int type) {
  if (job.reduce == LEAST) {
    atomicMin(Int(total).value, int(value));
  } else if (job.reduce == GREATEST) {
    atomicMax(Int(total).value, int(value));
#ifdef FLOAT_ATOMICS
  } else if (type == F32) {
    atomicAdd(Float(total).value, uintBitsToFloat(uint(value)));
#endif
  } else {
    // Whoever wraps the low half of an int64 carries into the high one.
    uint before = uint(atomicAdd(Int(total).value, int(value)));
    int high = int(value >> 32) + int(before + uint(value) < before);
    if (type == I64 && high != 0) atomicAdd(Int(total + 4).value, high);
  }
}

void main() {
  job = Job(job_address);
  if (invocation_number() >= job.walk.count) return;
  locate(job.walk, invocation_number());
  int64_t entry = load_index(address_in(job.index), job.index.dtype);
  if (entry < 0 || entry >= job.bound) {
    report(BAD_INDEX, entry, job.bound);
    return;
  }
  int dtype = job.table.dtype, size = size_of(dtype), type = compute_type(dtype);
  Address element = address_in(job.table) + entry * job.table_stride;
  Address total = address_in(job.totals) + entry * job.totals_stride;
  Int count = Int(address_in(job.counts) + entry * job.counts_stride);

  if (job.pass == OPEN) {
    store_bits(total, size_of(type), total_of(load_bits(element, size)));
    if (job.reduce == MEAN) count.value = 1;
  } else if (job.pass == JOIN) {
    uint64_t value = job.values.data == 0 ? job.constant : load_bits(address_in(job.values), size);
    if (job.reduce == NONE) {
      store_bits(element, size, value);
    } else {
      join(total_of(value), total, type);
    }
  } else if (job.pass == COUNT) {
    atomicAdd(count.value, 1);
  } else {
    uint64_t result = load_bits(total, size_of(type));
    if (job.has_keys != 0) result = uint64_t(flip_negative(uint(result)));
    if (job.reduce == MEAN) result = mean_of(result, int64_t(uint(count.value)), dtype);
    store_bits(element, size, narrow(result, type, dtype));
  }
}
