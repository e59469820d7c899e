#version 460
// The passes of gpu::LossJob. A device without float64 sums in float32.

#include "tile/job.glsl"
#include "tile/walk.glsl"
#include "tile/convert.glsl"

#ifdef FLOAT64
#define real double
#define Sums dvec2
const int REAL = F64;
real from_bits(uint64_t bits) { return uint64BitsToDouble(bits); }
uint64_t to_bits(real value) { return doubleBitsToUint64(value); }
#else
#define real float
#define Sums vec2
const int REAL = F32;
real from_bits(uint64_t bits) { return uintBitsToFloat(uint(bits)); }
uint64_t to_bits(real value) { return uint64_t(floatBitsToUint(value)); }
#endif

JOB Job {
  Walk walk;
  Strided target, scores, losses;
  Address weights;
  int64_t weight_stride, class_stride, classes, ignored;
  Address sums, fault;
  int pass, reduction, is_backward, blocks;
};
POINTER(BlockSums, Sums, 16);  // The loss and the weight.

const int TOTAL = 1, GRADIENT = 2;
const int NONE = 0, MEAN = 1;

Job job;
shared Sums all_sums[GROUP_SIZE];

real read(Address at) {
  int dtype = job.scores.dtype;
  return from_bits(narrow(widen(load_bits(at, size_of(dtype)), dtype), compute_type(dtype), REAL));
}

void write(Address at, real value) {
  store_bits(at, size_of(job.scores.dtype), narrow(to_bits(value), REAL, job.scores.dtype));
}

real ratio(real a, real b) { return from_bits(quotient(to_bits(a), to_bits(b), REAL)); }

Sums take_sample(int64_t number) {
  locate(job.walk, number);
  int64_t target = load_index(address_in(job.target), job.target.dtype);
  bool is_class = target >= 0 && target < job.classes;
  if (target != job.ignored && !is_class) report(BAD_INDEX, target, job.classes);
  Address score = address_in(job.scores) + target * job.class_stride, loss = address_in(job.losses);
  Sums sums = Sums(0);
  if (target != job.ignored && is_class) {
    sums.y = job.weights != 0 ? read(job.weights + target * job.weight_stride) : real(1);
    sums.x = -sums.y * read(job.is_backward != 0 ? loss : score);
    if (job.pass == GRADIENT) write(score, job.reduction == MEAN ? ratio(sums.x, BlockSums(job.sums).value.y) : sums.x);
  }
  if (job.is_backward == 0 && job.reduction == NONE) write(loss, sums.x);
  return sums;
}

void main() {
  job = Job(job_address);
  Sums sums = Sums(0);
  if (job.pass == TOTAL) {
    for (int block = thread(); block < job.blocks; block += GROUP_SIZE) sums += BlockSums(job.sums + 16 * block).value;
  } else {
    for (int64_t i = invocation_number(); i < job.walk.count; i += job.blocks * GROUP_SIZE) sums += take_sample(i);
  }
  all_sums[thread()] = sums;
  barrier();
  if (thread() == 0 && job.pass != GRADIENT) {
    for (int i = 1; i < GROUP_SIZE; ++i) sums += all_sums[i];
    BlockSums(job.sums + 16 * group_number()).value = sums;
    if (job.pass == TOTAL && job.is_backward == 0) write(job.losses.data, job.reduction == MEAN ? ratio(sums.x, sums.y) : sums.x);
  }
  check_loops();
}
