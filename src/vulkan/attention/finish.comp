#version 460
// Merges the splits of four queries, with 16 invocations for each.

#include "tile/job.glsl"
#include "tile/convert.glsl"
#include "attention/block.glsl"
#include "attention/result.glsl"

const int TEAM = GROUP_SIZE / 4;

float max_of(int query, int part) { return Float(job.state_maxes + 4 * state_of(query, part)).value; }

void main() {
  int query = thread() / TEAM;
  if (!find_block(1) || query >= block.queries) return;
  Softmax merged = Softmax(LOWEST, 0.0);
  for (int part = 0; part < job.parts; ++part) merged.max = larger(merged.max, max_of(query, part));
  for (int part = 0; part < job.parts; ++part) {
    float sum = job.state_sums != 0 ? Float(job.state_sums + 4 * state_of(query, part)).value : 1.0;
    merged.sum += sum * exp_nonpositive(max_of(query, part) - merged.max);
  }
  Destination to = finish_query(query, merged, thread() % TEAM == 0);
  for (int column = thread() % TEAM; column < job.dv; column += TEAM) {
    float value = 0;
    for (int part = 0; part < job.parts; ++part) {
      // A part that saw no key does not count, whatever its values are.
      float top = max_of(query, part);
      if (top == -INFINITY) continue;
      value += exp_nonpositive(top - merged.max) * Float(job.state_values + 4 * (state_of(query, part) * job.dv + column)).value;
    }
    store_float(to.row + column * to.stride, to.dtype, value * to.factor);
  }
  check_loops();
}
