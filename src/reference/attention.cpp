#include <vector>

#include "core/view.hpp"
#include "reference/reference.hpp"
#include "reference/tensor_access.hpp"

namespace tilewright::reference {
namespace {

// A logit and the row that it weighs. A sink has no row.
struct Term {
  double logit;
  const double* values;
};

// Writes the softmax-weighted sum of the terms to the row `at`, and returns their log-sum-exp.
double write_softmax(std::vector<Term> terms, const TensorView& out, const Dims& at) {
  std::erase_if(terms, [](const Term& term) { return term.logit == -kInfinity; });
  double largest = -kInfinity;
  for (const Term& term : terms) largest = std::fmax(largest, term.logit);
  double total = 0;
  for (const Term& term : terms) total += std::exp(term.logit - largest);
  std::vector<double> row(out.sizes[out.rank() - 1]);
  for (const Term& term : terms) {
    const double weight = std::exp(term.logit - largest) / total;
    for (std::size_t i = 0; i < row.size(); ++i)
      row[i] += weight * (term.values ? term.values[i] : 0);
  }
  for (int64_t i = 0; i < std::ssize(row); ++i) put(out, append(at, {i}), row[i]);
  return largest + std::log(total);
}

// The elements of view[at..., :rows, :], row by row.
std::vector<double> read_matrix(const TensorView& view, const Dims& at, int64_t rows) {
  std::vector<double> matrix;
  for_each_element({rows, view.sizes[view.rank() - 1]}, [&](const Dims& cell) {
    matrix.push_back(get(view, append(at, {cell[0], cell[1]})));
  });
  return matrix;
}

bool is_visible(const AttentionOptions& options, const Dims& at, int64_t ahead) {
  if (options.mask && get(*options.mask, at) == 0) return false;
  if (options.causal != Causal::none && ahead > 0) return false;
  if (options.window.left && -ahead > *options.window.left) return false;
  return !options.window.right || ahead <= *options.window.right;
}

}  // namespace

void attention(const TensorView& q, const TensorView& k, const TensorView& v, const TensorView& out,
               const AttentionOptions& options) {
  const int rank = out.rank();
  const int64_t rows = out.sizes[rank - 2];
  const int64_t d = q.sizes[q.rank() - 1];
  const int64_t dv = out.sizes[rank - 1];
  const int64_t kv_heads = std::max(k.sizes[k.rank() - 3], v.sizes[v.rank() - 3]);
  const double scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(d)));

  for_each_element(drop_last(out.sizes, 2), [&](const Dims& head) {
    const Dims entry = drop_last(head, 1);
    const Dims kv_head = append(entry, {head[rank - 3] / (out.sizes[rank - 3] / kv_heads)});
    const int64_t keys =
        options.kv_lengths ? get<int64_t>(*options.kv_lengths, entry) : k.sizes[k.rank() - 2];
    const auto queries = read_matrix(q, head, rows);
    const auto key_rows = read_matrix(k, kv_head, keys);
    const auto value_rows = read_matrix(v, kv_head, keys);

    for (int64_t row = 0; row < rows; ++row) {
      const int64_t position = options.causal == Causal::top_left ? row : row + keys - rows;
      std::vector<Term> terms;
      for (int64_t key = 0; key < keys; ++key) {
        const Dims at = append(head, {row, key});
        if (!is_visible(options, at, key - position)) continue;
        double score = 0;
        for (int64_t i = 0; i < d; ++i) score += queries[row * d + i] * key_rows[key * d + i];
        score *= scale;
        if (options.softcap) score = *options.softcap * std::tanh(score / *options.softcap);
        for (const auto& bias : options.biases) score += bias ? get(*bias, at) : 0;
        if (options.alibi_slopes) {
          score -= get(*options.alibi_slopes, head) * static_cast<double>(std::abs(key - position));
        }
        terms.push_back({score, &value_rows[key * dv]});
      }
      if (options.sinks) terms.push_back({get(*options.sinks, head), nullptr});
      const double lse = write_softmax(terms, out, append(head, {row}));
      if (options.lse) put(*options.lse, append(head, {row}), lse);
    }
  });
}

void merge_attention(std::span<const TensorView> outs, std::span<const TensorView> lses,
                     const TensorView& out, const TensorView& lse) {
  for_each_element(lse.sizes, [&](const Dims& at) {
    std::vector<std::vector<double>> rows;
    std::vector<Term> terms;
    for (std::size_t part = 0; part < outs.size(); ++part) {
      rows.push_back(read_matrix(unsqueeze(outs[part], at.size()), at, 1));
      terms.push_back({get(lses[part], at), rows.back().data()});
    }
    put(lse, at, write_softmax(terms, out, at));
  });
}

}  // namespace tilewright::reference
