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
  int64_t key = 0;
  double slope = 1;  // Of softcap.
  double weight = 0;
};

// Drops the hidden terms, sets the weights of the others, and returns the log-sum-exp.
double normalise(std::vector<Term>& terms) {
  std::erase_if(terms, [](const Term& term) { return term.logit == -kInfinity; });
  double largest = -kInfinity;
  for (const Term& term : terms) largest = std::fmax(largest, term.logit);
  double total = 0;
  for (const Term& term : terms) total += std::exp(term.logit - largest);
  for (Term& term : terms) term.weight = std::exp(term.logit - largest) / total;
  return largest + std::log(total);
}

// Writes the softmax-weighted sum of the terms to the row `at`, and returns their log-sum-exp.
double write_softmax(std::vector<Term> terms, const TensorView& out, const Dims& at) {
  const double lse = normalise(terms);
  std::vector<double> row(out.sizes[out.rank() - 1]);
  for (const Term& term : terms) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      row[i] += term.weight * (term.values ? term.values[i] : 0);
    }
  }
  for (int64_t i = 0; i < std::ssize(row); ++i) put(out, append(at, {i}), row[i]);
  return lse;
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
  for (const auto& bias : options.biases) {
    if (bias && get(*bias, at) == -kInfinity) return false;
  }
  if (options.causal != Causal::none && ahead > 0) return false;
  if (options.window.left && -ahead > *options.window.left) return false;
  return !options.window.right || ahead <= *options.window.right;
}

// One row of scores, and the matrices behind it.
struct Row {
  Dims head, kv_head;
  int64_t number;
  double scale;
  std::span<const double> query, keys;
  std::vector<Term> terms;
};

// Calls visit(row) on each row of the result, whose shape is `sizes`.
template <class Visitor>
void for_each_row(const TensorView& q, const TensorView& k, const TensorView& v, const Dims& sizes,
                  const AttentionOptions& options, Visitor visit) {
  const int rank = sizes.size();
  const int64_t rows = sizes[rank - 2];
  const int64_t d = q.sizes[q.rank() - 1];
  const int64_t dv = sizes[rank - 1];
  const int64_t kv_heads = std::max(k.sizes[k.rank() - 3], v.sizes[v.rank() - 3]);
  const double scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(d)));

  for_each_element(drop_last(sizes, 2), [&](const Dims& head) {
    const Dims entry = drop_last(head, 1);
    const Dims kv_head = append(entry, {head[rank - 3] / (sizes[rank - 3] / kv_heads)});
    const int64_t keys =
        options.kv_lengths ? get<int64_t>(*options.kv_lengths, entry) : k.sizes[k.rank() - 2];
    const auto queries = read_matrix(q, head, rows);
    const auto key_rows = read_matrix(k, kv_head, keys);
    const auto value_rows = read_matrix(v, kv_head, keys);
    const int64_t first_position =
        options.first_position.value_or(options.causal == Causal::top_left ? 0 : keys - rows);

    for (int64_t row = 0; row < rows; ++row) {
      const int64_t position = first_position + row;
      std::vector<Term> terms;
      for (int64_t key = 0; key < keys; ++key) {
        const Dims at = append(head, {row, key});
        if (!is_visible(options, at, key - position)) continue;
        double score = 0;
        for (int64_t i = 0; i < d; ++i) score += queries[row * d + i] * key_rows[key * d + i];
        score *= scale;
        const double capped = options.softcap ? std::tanh(score / *options.softcap) : 0;
        if (options.softcap) score = *options.softcap * capped;
        for (const auto& bias : options.biases) score += bias ? get(*bias, at) : 0;
        if (options.alibi_slopes) {
          score -= get(*options.alibi_slopes, head) * static_cast<double>(std::abs(key - position));
        }
        terms.push_back({score, &value_rows[key * dv], key, 1 - capped * capped});
      }
      if (options.sinks) terms.push_back({get(*options.sinks, head), nullptr});
      visit(
          Row{head, kv_head, row, scale, std::span(queries).subspan(row * d, d), key_rows, terms});
    }
  });
}

void add_to(const std::optional<TensorView>& view, const Dims& at, double value) {
  if (view) write_as(locate(*view, at), get(*view, at) + value);
}

}  // namespace

void attention(const TensorView& q, const TensorView& k, const TensorView& v, const TensorView& out,
               const AttentionOptions& options) {
  for_each_row(q, k, v, out.sizes, options, [&](const Row& row) {
    const Dims at = append(row.head, {row.number});
    const double lse = write_softmax(row.terms, out, at);
    if (options.lse) put(*options.lse, at, lse);
  });
}

void attention_backward(const TensorView& grad_out, const TensorView& q, const TensorView& k,
                        const TensorView& v, const TensorView& out, const AttentionGradients& sums,
                        const AttentionOptions& options,
                        const std::optional<TensorView>& grad_lse) {
  for_each_row(q, k, v, out.sizes, options, [&](Row row) {
    const Dims at = append(row.head, {row.number});
    std::vector<double> gradient(out.sizes[at.size()]);
    const int64_t d = std::ssize(row.query);
    double delta = grad_lse ? -get(*grad_lse, at) : 0;
    for (int64_t i = 0; i < std::ssize(gradient); ++i) {
      gradient[i] = get(grad_out, append(at, {i}));
      delta += gradient[i] * get(out, append(at, {i}));
    }
    normalise(row.terms);
    for (const Term& term : row.terms) {
      if (term.values == nullptr) {
        add_to(sums.sinks, row.head, -term.weight * delta);
        continue;
      }
      double grad_weight = 0;
      for (int64_t i = 0; i < std::ssize(gradient); ++i) {
        grad_weight += gradient[i] * term.values[i];
        add_to(sums.v, append(row.kv_head, {term.key, i}), term.weight * gradient[i]);
      }
      const double grad_score = term.weight * (grad_weight - delta);
      for (const auto& bias : sums.biases) add_to(bias, append(at, {term.key}), grad_score);
      const double grad_product = grad_score * term.slope * row.scale;
      for (int64_t i = 0; i < d; ++i) {
        add_to(sums.q, append(at, {i}), grad_product * row.keys[term.key * d + i]);
        add_to(sums.k, append(row.kv_head, {term.key, i}), grad_product * row.query[i]);
      }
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
