#include "reference/reference.hpp"

namespace tilewright::reference {
namespace {

// The format is defined in float32 arithmetic, so this is too.
void quantize_block(const std::array<float, kBlockValues>& values, DType dtype, std::byte* block) {
  float extreme = values[0];
  for (const float value : values) extreme = std::abs(value) > std::abs(extreme) ? value : extreme;
  const float scale = dtype == DType::q8_0 ? std::abs(extreme) / 127 : extreme / -8;
  const float inverse = scale == 0 ? 0 : 1 / scale;
  write_as(block, nearest_half<Float16>(scale));
  const auto nibble = [&](int at) { return std::min(15, int(values[at] * inverse + 8.5F)); };
  for (int at = 0; at < size_of(dtype) - 2; ++at) {
    block[2 + at] = std::byte(dtype == DType::q8_0 ? int(std::round(values[at] * inverse)) & 0xff
                                                   : nibble(at) + 16 * nibble(at + 16));
  }
}

}  // namespace

void quantize(const TensorView& x, const TensorView& blocks) {
  for_each_element(blocks.sizes, [&](const Dims& block) {
    std::array<float, kBlockValues> values{};
    Dims at = block;
    for (int i = 0; i < kBlockValues; ++i) {
      at[at.size() - 1] = block[at.size() - 1] * kBlockValues + i;
      values[i] = get<float>(x, at);
    }
    quantize_block(values, blocks.dtype, locate(blocks, block));
  });
}

void dequantize(const TensorView& blocks, const TensorView& out) {
  for_each_element(out.sizes, [&](const Dims& at) {
    Dims owner = at;
    owner[at.size() - 1] /= kBlockValues;
    const std::byte* block = locate(blocks, owner);
    const std::int64_t i = at[at.size() - 1] % kBlockValues;
    const int code = blocks.dtype == DType::q8_0
                         ? read_as<std::int8_t>(block + 2 + i)
                         : read_as<std::uint8_t>(block + 2 + i % 16) / (i < 16 ? 1 : 16) % 16 - 8;
    put(out, at, code * read_number<Number>(block, DType::f16));
  });
}

}  // namespace tilewright::reference
