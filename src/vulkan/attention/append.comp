#version 460
// Converts four rows of q into the last keys of k, with 16 invocations for each.

#include "tile/job.glsl"
#include "tile/convert.glsl"
#include "tile/blocks.glsl"
#include "attention/block.glsl"

const int TEAM = GROUP_SIZE / 4;

Run run_at(Operand operand, Address row, int column) {
  return Run(row + (operand.dtype >= Q8_0 ? column / 32 : column) * operand.column_stride, operand.column_stride, operand.dtype);
}

void main() {
  int query = thread() / TEAM;
  if (!find_block(1) || query >= block.queries) return;
  if (block.keys < block.rows) {
    report(BAD_LENGTH, block.keys, job.keys);
    return;
  }
  Address to = key_row(job.k, block.keys - block.rows + row_of(query));
  for (int column = 32 * (thread() % TEAM); to != 0 && column < job.d; column += 32 * TEAM) {
    convert_run(run_at(job.q, query_row(job.q, query), column), run_at(job.k, to, column), min(job.d - column, 32));
  }
  check_loops();
}
