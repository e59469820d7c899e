#include "reference/reference.hpp"

namespace tilewright::reference {
namespace {

// Reads the fields of one block, bit by bit.
struct Fields {
  const std::byte* block;

  // `count` bits, from bit `first` on, counting from the byte at `offset`.
  int bits(int offset, int first, int count) const {
    int value = 0;
    for (int bit = first + count - 1; bit >= first; --bit) {
      value = 2 * value + std::to_integer<int>(block[offset + bit / 8] >> bit % 8) % 2;
    }
    return value;
  }
  int signed_byte(int offset) const { return (bits(offset, 0, 8) + 128) % 256 - 128; }
  double half(int offset) const { return read_number<double>(block + offset, DType::f16); }
  // Runs of 2·width values, the first `width` of which are the low halves of `width` bytes.
  int nibble(int offset, int width, int i) const {
    return bits(offset + i / (2 * width) * width + i % width, i / width % 2 * 4, 4);
  }
};

double with_minimum(Fields in, int i, int code) {
  const int group = i / 32;
  const auto multiple = [&](int part) {
    if (group < 4) return in.bits(4 + 4 * part + group, 0, 6);
    return in.bits(8 + group, 4 * part, 4) + 16 * in.bits(4 * part + group, 6, 2);
  };
  return in.half(0) * multiple(0) * code - in.half(2) * multiple(1);
}

double four_bit_float(int code) {
  const int exponent = code / 2 % 4;
  const double magnitude = exponent == 0 ? code % 2 * 0.5 : std::ldexp(2 + code % 2, exponent - 2);
  return code < 8 ? magnitude : 0 - magnitude;
}

double value_of(DType dtype, Fields in, int i) {
  constexpr std::array kUnevenLevels{-127, -104, -83, -65, -49, -35, -22, -10,
                                     1,    13,   25,  38,  53,  69,  89,  113};
  switch (dtype) {
    case DType::q8_0:
      return in.half(0) * in.signed_byte(2 + i);
    case DType::q4_0:
      return in.half(0) * (in.nibble(2, 16, i) - 8);
    case DType::q5_0:
      return in.half(0) * (in.nibble(6, 16, i) + 16 * in.bits(2, i, 1) - 16);
    case DType::q4_k:
      return with_minimum(in, i, in.nibble(16, 32, i));
    case DType::q5_k:
      return with_minimum(in, i, in.nibble(48, 32, i) + 16 * in.bits(16 + i % 32, i / 32, 1));
    case DType::q6_k:
      return in.half(208) * in.signed_byte(192 + i / 16) *
             (in.nibble(0, 64, i) + 16 * in.bits(128 + i / 128 * 32 + i % 32, i / 32 % 4 * 2, 2) -
              32);
    case DType::iq4_xs:
      return in.half(0) * (in.bits(4, i / 32 * 4, 4) + 16 * in.bits(2, i / 32 * 2, 2) - 32) *
             kUnevenLevels[in.nibble(8, 16, i)];
    case DType::mxfp4:
      return std::ldexp(four_bit_float(in.nibble(1, 16, i)), in.bits(0, 0, 8) - 127);
    default:
      throw TypeError("the reference has no decoder for this dtype");
  }
}

// These formats are defined in float32 arithmetic, so this is too.
void quantize_block(const std::array<float, 32>& values, DType dtype, std::byte* block) {
  if (!has_fixed_encoding(dtype)) throw TypeError("the reference has no encoder for this dtype");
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
    std::array<float, 32> values{};
    Dims at = block;
    for (int i = 0; i < 32; ++i) {
      at[at.size() - 1] = block[at.size() - 1] * 32 + i;
      values[i] = get<float>(x, at);
    }
    quantize_block(values, blocks.dtype, locate(blocks, block));
  });
}

float decode(DType dtype, const std::byte* block, int index) {
  return static_cast<float>(value_of(dtype, {block}, index));
}

void dequantize(const TensorView& blocks, const TensorView& out) {
  const int values = values_in(blocks.dtype);
  for_each_element(out.sizes, [&](const Dims& at) {
    Dims owner = at;
    owner[at.size() - 1] /= values;
    put(out, at,
        decode(blocks.dtype, locate(blocks, owner), static_cast<int>(at[at.size() - 1] % values)));
  });
}

}  // namespace tilewright::reference
