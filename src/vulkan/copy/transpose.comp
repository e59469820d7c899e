#version 460
// A group takes a square through shared memory, so that reads and writes are both dense.

#include "tile/job.glsl"
#include "tile/walk.glsl"

layout(constant_id = 2) const int SIZE = 4;

JOB Job {
  Walk walk;
  Strided to, from;
  int64_t columns, rows;
};

const int SIDE = 32;
// One more element in a row spreads a column over the banks.
shared uint low[SIDE][SIDE + 1];
shared uint high[SIZE == 8 ? SIDE : 1][SIDE + 1];

void main() {
  Job job = Job(job_address);
  locate(job.walk, int64_t(group_number()));
  int columns = int(min(job.columns - coordinates[0] * SIDE, int64_t(SIDE)));
  int rows = int(min(job.rows - coordinates[1] * SIDE, int64_t(SIDE)));
  int lane = thread() % SIDE;
  Address from = address_in(job.from, SIDE, 2) + lane * job.from.strides[1];
  Address to = address_in(job.to, SIDE, 2) + lane * job.to.strides[0];
  int64_t from_step = job.from.strides[0], to_step = job.to.strides[1];

  for (int column = thread() / SIDE; column < columns && lane < rows; column += GROUP_SIZE / SIDE) {
    uint64_t bits = load_bits(from + column * from_step, SIZE);
    low[lane][column] = uint(bits);
    if (SIZE == 8) high[lane][column] = uint(bits >> 32);
  }
  barrier();
  for (int row = thread() / SIDE; row < rows && lane < columns; row += GROUP_SIZE / SIDE) {
    if (SIZE == 8) Two(to + row * to_step).value = uvec2(low[row][lane], high[row][lane]);
    if (SIZE != 8) store_bits(to + row * to_step, SIZE, uint64_t(low[row][lane]));
  }
}
