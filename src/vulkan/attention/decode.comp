#version 460
// Attention for few queries. K and V are read once, straight into registers, with the head's
// columns across a subgroup.

#extension GL_KHR_shader_subgroup_arithmetic : require

#include "tile/job.glsl"
#include "tile/convert.glsl"
#include "attention/block.glsl"
#include "attention/result.glsl"
#include "attention/online.glsl"

shared vec4 queries[QUERIES * WIDTH / 4];
bool has_queries = false;

void multiply_keys(int count) {
  if (!has_queries) {
    for (int i = thread(); i < QUERIES * WIDTH / 4; i += GROUP_SIZE) {
      queries[i] = load_four(q_layout, q_rows[4 * i / WIDTH], 4 * i % WIDTH);
    }
    has_queries = true;
  }
  barrier();
  for (uint key = gl_SubgroupID; key < count; key += gl_NumSubgroups) {
    Address row = k_rows[key];
    vec4 products = vec4(0);  // One for each query.
    for (int column = 4 * int(lane); column < k_layout.columns; column += 4 * int(lanes)) {
      vec4 k = load_four(k_layout, row, column);
      [[unroll]] for (int query = 0; query < QUERIES; ++query) products[query] += dot(queries[(query * WIDTH + column) / 4], k);
    }
    [[unroll]] for (int query = 0; query < QUERIES; ++query) {
      float product = subgroupAdd(products[query]);
      if (lane == 0) scores[query * KEYS + key] = product;
    }
  }
}

void add_weighted_values(int count) {
  for (int column = 4 * thread(); column < v_layout.columns; column += 4 * GROUP_SIZE) {
    mat4 totals = mat4(0);  // A column for each query.
    for (int key = 0; key < count; ++key) {
      vec4 v = load_four(v_layout, v_rows[key], column);
      [[unroll]] for (int query = 0; query < QUERIES; ++query) totals[query] = add_weighted(totals[query], scores[query * KEYS + key], v);
    }
    [[unroll]] for (int query = 0; query < QUERIES; ++query) add_to_sums(query, column, totals[query]);
  }
}
