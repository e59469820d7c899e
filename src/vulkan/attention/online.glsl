// The running softmax that decode and prefill share. Each supplies the two products, for the KEYS
// keys whose rows are in k_rows and v_rows.

layout(constant_id = 0) const int QUERIES = 4;
layout(constant_id = 1) const int WIDTH = 128;  // At least both head sizes.
const int KEYS = GROUP_SIZE;
const float HIDDEN = -1.0;  // In place of a weight, since zero times a hidden NaN would be NaN.

shared Address q_rows[QUERIES], k_rows[KEYS], v_rows[KEYS];  // Zero where there is none.
shared float scores[QUERIES * KEYS];
shared float sums[QUERIES * WIDTH];
shared Softmax softmaxes[QUERIES];

// Counted, because some devices run fewer lanes than gl_SubgroupSize says.
uint lanes, lane;

// What is read in the inner loops, held in registers.
struct Rows {
  int64_t stride;
  int columns, dtype;
  bool is_dense;
};
Rows q_layout, k_layout, v_layout;

Rows layout_of(Operand operand, int columns) {
  return Rows(operand.column_stride, columns, operand.dtype, operand.is_aligned != 0 && operand.dtype < Q8_0);
}

// Four values from a multiple of four, with zeros past the edge.
vec4 load_four(Rows rows, Address row, int column) {
  vec4 values = vec4(0);
  if (row == 0) return values;
  if (rows.is_dense && column + 4 <= rows.columns) {
    if (rows.dtype == F32) return uintBitsToFloat(Four(row + 4 * column).value);
    uvec2 pairs = Two(row + 2 * column).value;
    if (rows.dtype == F16) return vec4(unpackHalf2x16(pairs.x), unpackHalf2x16(pairs.y));
    return uintBitsToFloat(uvec4(pairs << 16, pairs & 0xffff0000u).xzyw);
  }
  [[dont_unroll]] for (int i = min(rows.columns - column, 4) - 1; i >= 0; --i) {
    values = vec4(load_float(row, rows.stride, column + i, rows.dtype), values.xyz);
  }
  return values;
}

vec4 add_weighted(vec4 sum, float weight, vec4 values) { return weight == HIDDEN ? sum : sum + weight * values; }

// sums[query][column...] += values
void add_to_sums(int query, int column, vec4 values) {
  [[unroll]] for (int i = 0; i < 4; ++i) sums[query * WIDTH + column + i] += values[i];
}

void multiply_keys(int count);        // Fills scores.
void add_weighted_values(int count);  // Adds to sums, with the weights in scores.

// tanh(x), with a small error beside x too: the cap multiplies it.
float capped(float x) {
  float square = x * x;
  if (square < 0.04) return x * (1 + square * (-1.0 / 3 + square * (2.0 / 15 + square * (-17.0 / 315 + square * (62.0 / 2835)))));
  float decay = exp_nonpositive(-2 * abs(x));
  return (x < 0 ? decay - 1 : 1 - decay) / (1 + decay);
}

float score_of(int query, int key, float product) {
  ivec2 seen = keys_seen(query);
  if (key < seen.x || key >= min(seen.y, block.key_end)) return -INFINITY;
  float score = product * job.scale;
  if (job.softcap != 0) score = job.softcap * capped(score / job.softcap);
  if (job.has_addends == 0) return score;
  if (job.mask.data != 0 && Byte(padded_row(job.mask, query) + key * job.mask.column_stride).value == 0) return -INFINITY;
  // The biases, and then ALiBi's slopes.
  [[dont_unroll]] for (int i = 0; i < 3; ++i) {
    Operand operand = i < 2 ? job.biases[i] : job.alibi_slopes;
    if (operand.data == 0) continue;
    float factor = i < 2 ? 1.0 : -abs(float(block.first_position + row_of(query) - key));
    float value = load_option(operand, padded_row(operand, query), i < 2 ? key : 0);
    if (i < 2 && value == -INFINITY) return -INFINITY;
    score += factor * value;
  }
  return score;
}

// Turns the products into weights, in place, and rescales what was summed before.
void compute_weights(int first, int count) {
  for (int query = 0; query < block.queries; ++query) {
    int at = query * KEYS + thread();
    scores[at] = score_of(query, first + thread(), scores[at]);
  }
  barrier();
  for (uint query = gl_SubgroupID; query < block.queries; query += gl_NumSubgroups) {
    Softmax old = softmaxes[query];
    float top = old.max, sum = 0;
    for (uint key = lane; key < count; key += lanes) top = larger(top, scores[query * KEYS + key]);
    top = subgroupMax(top);
    for (uint key = lane; key < KEYS; key += lanes) {
      float score = scores[query * KEYS + key], weight = exp_nonpositive(score - top);
      scores[query * KEYS + key] = score == -INFINITY ? HIDDEN : weight;
      sum += weight;
    }
    sum = subgroupAdd(sum);
    float factor = exp_nonpositive(old.max - top);
    for (uint column = lane; column < job.dv; column += lanes) sums[query * WIDTH + column] *= factor;
    if (subgroupElect()) softmaxes[query] = Softmax(top, old.sum * factor + sum);
  }
}

void main() {
  lanes = subgroupAdd(1u);
  lane = subgroupExclusiveAdd(1u);
  if (!find_block(KEYS)) return;
  q_layout = layout_of(job.q, job.d);
  k_layout = layout_of(job.k, job.d);
  v_layout = layout_of(job.v, job.dv);
  if (thread() < QUERIES) {
    q_rows[thread()] = thread() < block.queries ? query_row(job.q, thread()) : 0ul;
    softmaxes[thread()] = Softmax(LOWEST, 0.0);
  }
  for (int i = thread(); i < QUERIES * WIDTH; i += GROUP_SIZE) sums[i] = 0;

  for (int first = block.key_begin; first < block.key_end; first += KEYS) {
    int count = min(block.key_end - first, KEYS);
    k_rows[thread()] = thread() < count ? key_row(job.k, first + thread()) : 0ul;
    v_rows[thread()] = thread() < count ? key_row(job.v, first + thread()) : 0ul;
    barrier();
    multiply_keys(count);
    barrier();
    compute_weights(first, count);
    barrier();
    add_weighted_values(count);
    barrier();
  }
  barrier();

  for (uint query = gl_SubgroupID; query < block.queries; query += gl_NumSubgroups) {
    Destination to = finish_query(int(query), softmaxes[query], lane == 0);
    for (int column = int(lane); column < job.dv; column += int(lanes)) {
      store_float(to.row + column * to.stride, to.dtype, sums[query * WIDTH + column] * to.factor);
    }
  }
  check_loops();
}
