#version 460

#include "tile/job.glsl"
#include "tile/walk.glsl"

layout(constant_id = 2) const int SIZE = 4;

JOB Job {
  Walk walk;
  Strided values, table, index;
  int64_t bound, entry_stride;
};

void main() {
  Job job = Job(job_address);
  if (invocation_number() >= job.walk.count) return;
  locate(job.walk, invocation_number());
  int64_t entry = load_index(address_in(job.index), job.index.dtype);
  if (entry < 0 || entry >= job.bound) {
    report(BAD_INDEX, entry, job.bound);
  } else {
    move_item(address_in(job.table) + entry * job.entry_stride, address_in(job.values), SIZE);
  }
}
