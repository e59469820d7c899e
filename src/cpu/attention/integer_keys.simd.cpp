#include "cpu/attention/integer_keys.hpp"

#include <bit>

#include "cpu/formats/fit.hpp"

TW_TARGET_BEGIN
namespace {

// A vector of codes is two blocks of 32.
constexpr bool kHoldsTwoBlocks = kVectorBytes == 64;

// It takes the place of a query's next kVectorBytes floats. A value is (128·high + low)·scale.
struct QueryDigits {
  std::int8_t high[kVectorBytes];
  std::int8_t low[kVectorBytes];
  std::int32_t starts[kLanes];  // What makes up for the 128 that is added to each key's code.
  float scale;
};

TW_INLINE const QueryDigits& digits_at(const float* query, int64_t column) {
  return *reinterpret_cast<const QueryDigits*>(query + column);
}

// The codes of two blocks, as bytes around 128. Those of Q4_0 are 16 times too large.
template <DType Type>
TW_INLINE U32 load_codes(const std::byte* blocks) {
  const std::byte* first = blocks + sizeof(Float16);
  const std::byte* second = first + size_of(Type);
  if constexpr (Type == DType::q8_0) {
    return concatenate(load_bits<U16>(first), load_bits<U16>(second)) ^ 0x80808080U;
  } else {
    const std::byte* const segments[] = {first, first, second, second};
    const U32 low_halves_first = ~convert<U32>(lane_numbers()) & 4U;
    return load_segments(segments, 1, 0) << low_halves_first & 0xf0f0f0f0U;
  }
}

template <DType Type>
TW_INLINE F32 load_scales(const std::byte* blocks) {
  // Whole words, because GCC broadcasts halves in many steps. Narrowing keeps the scales.
  const U32 first = U32{} + read_as<std::uint32_t>(blocks);
  const U32 second = U32{} + read_as<std::uint32_t>(blocks + size_of(Type));
  return from_float16(convert<U16>(lane_numbers() < kLanes / 2.0F ? first : second));
}

// For kLanes / Queries keys at a time, whose sums are reduced together.
template <DType Type, int Queries>
[[gnu::noinline]] void score_as_integers(const StripWork work, FloatRows q, float scale,
                                         FloatRows scores) {
  constexpr int kKeys = kLanes / Queries;
  constexpr int kTogether = std::min(kKeys, 4);
  constexpr int kStep = 2 * size_of(Type);
  for (int64_t first = 0; first < work.keys; first += kKeys) {
    F32 sums[kLanes];
    TW_UNROLL
    for (F32& sum : sums) sum = F32{};
    TW_UNROLL
    for (int part = 0; part < kKeys; part += kTogether) {
      for (int64_t column = 0, at = 0; column < work.columns; column += kVectorBytes, at += kStep) {
        const int64_t* offsets = opaque(work.strip.offsets + first + part);
        const int64_t* later = opaque(work.ahead.offsets + first + part);
        U32 codes[kTogether];
        F32 scales[kTogether];
        TW_UNROLL
        for (int key = 0; key < kTogether; ++key) {
          prefetch(work.ahead.base + at, later[key]);
          if (kStep > kCacheLine) prefetch(work.ahead.base + at, later[key] + kStep - 1);
          codes[key] = load_codes<Type>(work.strip.base + at + offsets[key]);
          scales[key] = load_scales<Type>(work.strip.base + at + offsets[key]);
        }
        TW_UNROLL
        for (int i = 0; i < Queries * kTogether; ++i) {
          const int query = i / kTogether;
          const int key = i % kTogether;
          const QueryDigits& digits = digits_at(q[query], column);
          I32 dot =
              dot_bytes(codes[key], load_bits<U32>(digits.high), load_bits<I32>(digits.starts));
          dot = dot_bytes(codes[key], load_bits<U32>(digits.low), dot * 128);
          F32& sum = sums[query * kKeys + part + key];
          sum = fma(convert<F32>(dot), scales[key], sum);
        }
      }
    }
    const F32 totals = sum_each(sums) * (Type == DType::q4_0 ? 1.0F / 16 : 1.0F);
    TW_UNROLL
    for (int query = 0; query < Queries; ++query) {
      float scaled[kLanes];
      store(scaled, totals * digits_at(q[query], 0).scale * scale);
      std::memcpy(scores[query] + first, scaled + query * kKeys, kKeys * sizeof(float));
    }
  }
}

template <DType Type>
void score_in_runs(const StripWork& work, FloatRows q, float scale, FloatRows scores) {
  for (int64_t first = 0; first < work.queries;) {
    const int64_t count = std::bit_floor(std::min<std::uint64_t>(work.queries - first, 4));
    (count == 4   ? score_as_integers<Type, 4>
     : count == 2 ? score_as_integers<Type, 2>
                  : score_as_integers<Type, 1>)(work, q.from(first), scale, scores.from(first));
    first += count;
  }
}

}  // namespace

bool has_integer_keys(const AttentionProblem& problem) {
  return kHoldsTwoBlocks && can_use(kByteDotsNeed) && problem.precision == Precision::fast &&
         (problem.k.dtype == DType::q8_0 || problem.k.dtype == DType::q4_0) &&
         problem.d % kVectorBytes == 0;
}

void round_query(float* query, int64_t d) {
  constexpr float kLargestCode = 127 * 128;
  const float largest = largest_magnitude(query, static_cast<int>(d));
  const bool is_usable = largest > 1e-33F && largest < kInfinity;
  for (int64_t column = 0; column < d; column += kVectorBytes) {
    QueryDigits digits;
    for (int at = 0; at < kVectorBytes; at += kLanes) {
      const F32 code =
          is_usable ? round(load(query + column + at) * (kLargestCode / largest)) : F32{};
      const F32 high = round(code * (1.0F / 128));
      store_bits(digits.high + at, narrow_to_bytes(convert<I32>(high)));
      store_bits(digits.low + at, narrow_to_bytes(convert<I32>(code - high * 128)));
    }
    const U32 ones = U32{} + 0x01010101U;
    const I32 highs = dot_bytes(ones, load_bits<U32>(digits.high), I32{});
    store_bits(digits.starts, -dot_bytes(ones, load_bits<U32>(digits.low), highs * 128));
    digits.scale = largest < kInfinity ? largest / kLargestCode : NAN;
    write_as(query + column, digits);
  }
}

void dot_strip_as_integers(DType dtype, const StripWork& work, FloatRows q, float scale,
                           FloatRows scores) {
  if constexpr (kHoldsTwoBlocks) {
    const auto run = dtype == DType::q8_0 ? score_in_runs<DType::q8_0> : score_in_runs<DType::q4_0>;
    run(work, q, scale, scores);
  }
}

TW_TARGET_END
