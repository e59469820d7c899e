#version 460
// Attention for 16 queries at a time. Slices of Q, K and V pass through shared memory, and are
// multiplied there by register tiles, or with COOPERATIVE by the device's matrix units.

#extension GL_KHR_shader_subgroup_arithmetic : require
#ifdef COOPERATIVE
#ifndef GL_KHR_cooperative_matrix
#error This compiler has no cooperative matrices.
#endif
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#endif

#include "tile/job.glsl"
#include "tile/convert.glsl"
#include "attention/block.glsl"
#include "attention/result.glsl"
#include "attention/online.glsl"

// At a width of 256, all shared memory comes to 31 KiB.
const int SLICE = 32;
#ifdef COOPERATIVE
#define Staged float16_t
const int STRIDE = SLICE + 8;
#else
#define Staged float
const int STRIDE = SLICE + 1;
#endif
shared Staged q_slice[16 * STRIDE], kv_slice[KEYS * STRIDE];

// Returns whether this invocation's share was finite.
bool stage_keys(Rows rows, bool is_v, int first_column) {
  bool is_whole = true;
  for (int i = 4 * thread(); i < KEYS * SLICE; i += 4 * GROUP_SIZE) {
    vec4 values = load_four(rows, is_v ? v_rows[i / SLICE] : k_rows[i / SLICE], first_column + i % SLICE);
    [[unroll]] for (int j = 0; j < 4; ++j) {
      kv_slice[i / SLICE * STRIDE + i % SLICE + j] = Staged(values[j]);
      is_whole = is_whole && is_finite(values[j]);
    }
  }
  return is_whole;
}

void stage_queries(int first_column) {
  for (int i = 4 * thread(); i < 16 * SLICE; i += 4 * GROUP_SIZE) {
    vec4 values = load_four(q_layout, q_rows[i / SLICE], first_column + i % SLICE);
    [[unroll]] for (int j = 0; j < 4; ++j) q_slice[i / SLICE * STRIDE + i % SLICE + j] = Staged(values[j]);
  }
}

vec4 staged_four(int first, int step) {
  return vec4(kv_slice[first], kv_slice[first + step], kv_slice[first + 2 * step], kv_slice[first + 3 * step]);
}

// An invocation takes two queries and four columns of the slice.
void weigh_slice(int first_column, int count) {
  int query = thread() / 8 * 2, column = thread() % 8 * 4;
  vec4 upper = vec4(0), lower = vec4(0);
  for (int key = 0; key < count; ++key) {
    vec4 v = staged_four(key * STRIDE + column, 1);
    upper = add_weighted(upper, scores[query * KEYS + key], v);
    lower = add_weighted(lower, scores[(query + 1) * KEYS + key], v);
  }
  add_to_sums(query, first_column + column, upper);
  add_to_sums(query + 1, first_column + column, lower);
}

#ifndef COOPERATIVE

// An invocation takes four queries and four keys, 16 apart.
void multiply_keys(int count) {
  int query = thread() / 16 * 4, key = thread() % 16;
  mat4 products = mat4(0);
  for (int first = 0; first < k_layout.columns; first += SLICE) {
    stage_queries(first);
    stage_keys(k_layout, false, first);
    barrier();
    for (int column = 0; column < min(k_layout.columns - first, SLICE); ++column) {
      vec4 k = staged_four(key * STRIDE + column, 16 * STRIDE);
      [[unroll]] for (int i = 0; i < 4; ++i) products[i] += q_slice[(query + i) * STRIDE + column] * k;
    }
    barrier();
  }
  [[unroll]] for (int i = 0; i < 16; ++i) scores[(query + i / 4) * KEYS + key + i % 4 * 16] = products[i / 4][i % 4];
}

void add_weighted_values(int count) {
  for (int first = 0; first < v_layout.columns; first += SLICE) {
    stage_keys(v_layout, true, first);
    barrier();
    weigh_slice(first, count);
    barrier();
  }
}

#else

layout(constant_id = 2) const int SIDE = 16;
#define Matrix(type, use) coopmat<type, gl_ScopeSubgroup, SIDE, SIDE, use>
const int BY_ROWS = gl_CooperativeMatrixLayoutRowMajor;

shared float16_t weights[16 * KEYS];
shared bool is_slice_finite;

// The subgroups share the squares of a product, which is summed in shared memory.
void multiply_keys(int count) {
  for (int i = thread(); i < 16 * KEYS; i += GROUP_SIZE) scores[i] = 0;
  for (int first = 0; first < k_layout.columns; first += SLICE) {
    stage_queries(first);
    stage_keys(k_layout, false, first);
    barrier();
    for (uint square = gl_SubgroupID; square < 16 * KEYS / (SIDE * SIDE); square += gl_NumSubgroups) {
      uint query = square / (KEYS / SIDE) * SIDE, key = square % (KEYS / SIDE) * SIDE;
      Matrix(float, gl_MatrixUseAccumulator) total;
      coopMatLoad(total, scores, query * KEYS + key, KEYS, BY_ROWS);
      for (int column = 0; column < SLICE; column += SIDE) {
        Matrix(float16_t, gl_MatrixUseA) q;
        Matrix(float16_t, gl_MatrixUseB) k;
        coopMatLoad(q, q_slice, query * STRIDE + column, STRIDE, BY_ROWS);
        coopMatLoad(k, kv_slice, key * STRIDE + column, STRIDE, gl_CooperativeMatrixLayoutColumnMajor);
        total = coopMatMulAdd(q, k, total);
      }
      coopMatStore(total, scores, query * KEYS + key, KEYS, BY_ROWS);
    }
    barrier();
  }
}

void weigh_slice_by_matrices(int first_column) {
  for (uint square = gl_SubgroupID; square < 16 * SLICE / (SIDE * SIDE); square += gl_NumSubgroups) {
    uint query = square / (SLICE / SIDE) * SIDE, column = square % (SLICE / SIDE) * SIDE;
    Matrix(float, gl_MatrixUseAccumulator) total;
    coopMatLoad(total, sums, query * WIDTH + first_column + column, WIDTH, BY_ROWS);
    for (int key = 0; key < KEYS; key += SIDE) {
      Matrix(float16_t, gl_MatrixUseA) p;
      Matrix(float16_t, gl_MatrixUseB) v;
      coopMatLoad(p, weights, query * KEYS + key, KEYS, BY_ROWS);
      coopMatLoad(v, kv_slice, key * STRIDE + column, STRIDE, BY_ROWS);
      total = coopMatMulAdd(p, v, total);
    }
    coopMatStore(total, sums, query * WIDTH + first_column + column, WIDTH, BY_ROWS);
  }
}

void add_weighted_values(int count) {
  for (int i = thread(); i < 16 * KEYS; i += GROUP_SIZE) weights[i] = float16_t(scores[i] == HIDDEN ? 0.0 : scores[i]);
  for (int first = 0; first < v_layout.columns; first += SLICE) {
    if (thread() == 0) is_slice_finite = true;
    barrier();
    if (!stage_keys(v_layout, true, first)) is_slice_finite = false;
    barrier();
    // The matrix units cannot skip a hidden NaN.
    if (is_slice_finite) {
      weigh_slice_by_matrices(first);
    } else {
      weigh_slice(first, count);
    }
    barrier();
  }
}

#endif
