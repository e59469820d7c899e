// When all keys score the same, causal attention gives the running mean of the values.

#include <iostream>
#include <tilewright/tilewright.hpp>
#include <vector>

namespace tw = tilewright;

int main() {
  const std::vector<float> queries{1, 2, 3, 4};
  const std::vector<float> keys{1, 1, 1, 1};
  const std::vector<float> values{10, 20, 30, 40};
  std::vector<float> means(4);

  const tw::Dims shape{1, 4, 1};  // heads, rows, head size
  tw::attention(tw::view(queries.data(), shape), tw::view(keys.data(), shape),
                tw::view(values.data(), shape), tw::view(means.data(), shape),
                {.causal = tw::Causal::bottom_right});

  for (const float mean : means) std::cout << mean << ' ';
  std::cout << "by " << tw::default_context().last_kernel() << '\n';
}
