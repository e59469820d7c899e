#version 460

#include "tile/job.glsl"
#include "tile/walk.glsl"
#include "tile/convert.glsl"
#include "tile/blocks.glsl"

JOB Job {
  Walk walk;
  Strided to, from;
  int64_t to_stride, from_stride;
};

void main() {
  Job job = Job(job_address);
  if (invocation_number() >= job.walk.count) return;
  locate(job.walk, invocation_number());
  convert_run(Run(address_in(job.from), job.from_stride, job.from.dtype), Run(address_in(job.to), job.to_stride, job.to.dtype), 32);
}
