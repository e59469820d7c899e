#include <numeric>

#include "core/view.hpp"
#include "reference/reference.hpp"

namespace tilewright::reference {
namespace {

using RowValues = std::vector<double>;

RowValues read_row(const TensorView& view, const Dims& entry, int64_t length) {
  RowValues row(length);
  for (int64_t i = 0; i < length; ++i) row[i] = get(view, append(entry, {i}));
  return row;
}

// Calls change(row, coordinates) on each row of x, and puts what it leaves into out.
void map_rows(const TensorView& x, const TensorView& out,
              const std::function<void(RowValues&, const Dims&)>& change) {
  const int64_t length = x.sizes[x.rank() - 1];
  for_each_element(drop_last(x.sizes, 1), [&](const Dims& entry) {
    RowValues row = read_row(x, entry, length);
    change(row, entry);
    for (int64_t i = 0; i < length; ++i) put(out, append(entry, {i}), row[i]);
  });
}

}  // namespace

void norm(const TensorView& x, bool is_centred, const std::optional<TensorView>& weight,
          const std::optional<TensorView>& bias, double eps, const TensorView& out) {
  map_rows(x, out, [&](RowValues& row, const Dims&) {
    const auto length = static_cast<double>(row.size());
    const double mean = is_centred ? std::accumulate(row.begin(), row.end(), 0.0) / length : 0;
    double squares = 0;
    for (const double value : row) squares += (value - mean) * (value - mean);
    for (int64_t i = 0; i < std::ssize(row); ++i) {
      row[i] = (row[i] - mean) / std::sqrt(squares / length + eps);
      if (weight) row[i] *= get(*weight, {i});
      if (bias) row[i] += get(*bias, {i});
    }
  });
}

void softmax(const TensorView& x, int dim, bool is_logarithm, const TensorView& out) {
  const int last = x.rank() - 1;
  map_rows(transpose(x, dim, last), transpose(out, dim, last), [&](RowValues& row, const Dims&) {
    double largest = -kInfinity;
    for (const double value : row) largest = std::max(largest, value);
    double sum = 0;
    for (const double value : row) sum += std::exp(value - largest);
    for (double& value : row) {
      value = is_logarithm ? value - largest - std::log(sum) : std::exp(value - largest) / sum;
    }
  });
}

void rope(const TensorView& x, const TensorView& cos, const TensorView& sin, int64_t pairs,
          bool interleaved, const TensorView& out) {
  map_rows(x, out, [&](RowValues& row, const Dims& entry) {
    const RowValues cosines = read_row(cos, entry, pairs);
    const RowValues sines = read_row(sin, entry, pairs);
    for (int64_t i = 0; i < pairs; ++i) {
      double& a = row[interleaved ? 2 * i : i];
      double& b = row[interleaved ? 2 * i + 1 : i + pairs];
      std::tie(a, b) = std::pair(a * cosines[i] - b * sines[i], b * cosines[i] + a * sines[i]);
    }
  });
}

}  // namespace tilewright::reference
