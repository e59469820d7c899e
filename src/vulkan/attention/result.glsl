// From unfinished softmaxes to results.

// With weights e^(score - max), `sum` is their sum. Before any key, max is the lowest finite float:
// minus infinity would make hidden keys NaN.
struct Softmax {
  float max, sum;
};

// It passes over NaN in b.
float larger(float a, float b) { return b > a ? b : a; }

float exp_nonpositive(float x) { return x < -87.0 ? 0.0 : is_nan(x) ? x : exp(x); }

// A bias or the like, which may be float64. A finite one stays finite: -1e308 must not be a mask.
float load_option(Operand operand, Address row, int column) {
  if (operand.dtype != F64) return load_float(row, operand.column_stride, column, operand.dtype);
  uint64_t bits = load_bits(row + column * operand.column_stride, 8);
  float value = uintBitsToFloat(uint(narrow(bits, F64, F32)));
  return (bits >> 52 & 0x7ff) != 0x7ff ? clamp(value, LOWEST, -LOWEST) : value;
}

int64_t state_of(int query, int split) {
  return split * job.states + block.first_state + int64_t(row_of(query)) * job.heads + head_of(query);
}

// Where a query's weighted sums go, and their factor.
struct Destination {
  Address row;
  int64_t stride;
  int dtype;
  float factor;
};

// Also writes the log-sum-exp, or a split's state, if this invocation is the leader.
Destination finish_query(int query, Softmax softmax, bool is_leader) {
  if (job.splits > 1) {
    int64_t state = state_of(query, block.split);
    if (is_leader) {
      Float(job.state_maxes + 4 * state).value = softmax.max;
      Float(job.state_sums + 4 * state).value = softmax.sum;
    }
    return Destination(job.state_values + 4 * state * job.dv, 4l, F32, 1.0);
  }
  float factor = 1.0;
  if (job.sinks.data != 0) {
    float sink = load_option(job.sinks, padded_row(job.sinks, query), 0), top = larger(softmax.max, sink);
    factor = exp_nonpositive(softmax.max - top);
    softmax = Softmax(top, softmax.sum * factor + exp_nonpositive(sink - top));
  }
  // A sum of zero means that no key was visible.
  if (job.lse.data != 0 && is_leader) {
    float lse = is_nan(softmax.sum) ? softmax.sum : softmax.max + log(softmax.sum);
    Float(query_row(job.lse, query)).value = softmax.sum == 0 ? -INFINITY : lse;
  }
  return Destination(query_row(job.result, query), job.result.column_stride, job.result.dtype, softmax.sum == 0 ? 0.0 : factor / softmax.sum);
}
