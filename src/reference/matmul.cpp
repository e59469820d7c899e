#include "core/view.hpp"
#include "reference/reference.hpp"

namespace tilewright::reference {

void matmul(const TensorView& a, const TensorView& b, const std::optional<TensorView>& bias,
            const TensorView& out) {
  const int64_t k = a.sizes[a.rank() - 1];
  const auto read_rows = [k](const TensorView& view, const Dims& entry, int64_t rows) {
    std::vector<double> values;
    for_each_element({rows, k}, [&](const Dims& cell) {
      values.push_back(get(view, append(entry, {cell[0], cell[1]})));
    });
    return values;
  };
  const Dims sides(out.sizes.end() - 2, out.sizes.end());
  for_each_element(drop_last(out.sizes, 2), [&](const Dims& entry) {
    const auto rows = read_rows(a, entry, sides[0]);
    const auto columns = read_rows(transpose(b, b.rank() - 2, b.rank() - 1), entry, sides[1]);
    for_each_element(sides, [&](const Dims& cell) {
      const Dims at = append(entry, {cell[0], cell[1]});
      double sum = bias ? get(*bias, at) : 0;
      for (int64_t i = 0; i < k; ++i) sum += rows[cell[0] * k + i] * columns[cell[1] * k + i];
      put(out, at, sum);
    });
  });
}

}  // namespace tilewright::reference
