#include "cpu/rows/passes.hpp"

#include <algorithm>

#include "cpu/simd/math.hpp"
#include "cpu/simd/store_two.hpp"

TW_TARGET_BEGIN
namespace {

using Terms = RowTerms<F32>;

// The reductions. take() adds a vector to the totals, and returns what may be kept of it.

struct Sum {
  static constexpr int kTotals = 1;
  static constexpr float kStart = 0;
  static constexpr bool kKeeps = false;
  static constexpr bool kPrefetches = true;
  TW_INLINE static F32 merge(F32 a, F32 b) { return a + b; }
  TW_INLINE static float merge_lanes(F32 lanes) { return reduce_sum(lanes); }
};

// It may miss a NaN, which then shows in the sum of the exponentials.
struct Maximum : Sum {
  static constexpr float kStart = -kInfinity;
  static constexpr bool kPrefetches = false;  // The next pass has time to spare.
  TW_INLINE static F32 merge(F32 a, F32 b) { return max(a, b); }
  TW_INLINE static float merge_lanes(F32 lanes) { return reduce_max(lanes); }
  TW_INLINE static F32 take(F32 x, const Terms& /*row*/, F32* totals) {
    totals[0] = max(totals[0], x);
    return x;
  }
};

struct Exponentials : Sum {
  static constexpr bool kKeeps = true;
  TW_INLINE static F32 take(F32 x, const Terms& row, F32* totals) {
    const F32 exponential = exp_nonpositive(x + row.shift);
    totals[0] += exponential;
    return exponential;
  }
};

struct Squares : Sum {
  TW_INLINE static F32 take(F32 x, const Terms& row, F32* totals) {
    const F32 d = x * row.scale;
    totals[0] = fma(d, d, totals[0]);
    return d;
  }
};

struct Moments : Sum {
  static constexpr int kTotals = 2;
  TW_INLINE static F32 take(F32 x, const Terms& row, F32* totals) {
    const F32 d = fma(x, row.scale, row.shift);
    totals[0] = fma(d, d, totals[0]);
    totals[1] += d;
    return d;
  }
};

// The formulas of the results.

TW_INLINE F32 softmax_of(F32 exponential, const Terms& row, F32 /*weight*/, F32 /*bias*/) {
  return exponential * row.factor;
}

TW_INLINE F32 log_softmax_of(F32 x, const Terms& row, F32 /*weight*/, F32 /*bias*/) {
  return (x + row.shift) - row.centre;
}

TW_INLINE F32 rms_norm_of(F32 x, const Terms& row, F32 weight, F32 /*bias*/) {
  return x * row.scale * row.factor * weight;
}

TW_INLINE F32 layer_norm_of(F32 x, const Terms& row, F32 weight, F32 bias) {
  return fma((fma(x, row.scale, row.shift) - row.centre) * row.factor, weight, bias);
}

using Formula = F32(F32, const Terms&, F32, F32);

// Vectors along a row of T. The last vector of a ragged row overlaps the one before.
template <class T>
struct Along {
  TW_INLINE static Terms terms_of(const RowTerms<PerRow>& all, int64_t row) {
    return {splat(all.scale[row]), splat(all.shift[row]), splat(all.centre[row]),
            splat(all.factor[row])};
  }

  template <class Pass>
  static void reduce(const RowBlock& given, const RowTerms<PerRow>& all, FloatRows totals) {
    const RowBlock block = given;
    const int64_t length = block.extent.columns;
    const auto is_new = lane_numbers() >= static_cast<float>(kLanes - length % kLanes);
    const bool keeps = Pass::kKeeps && block.exponentials.data != nullptr;
    for (int64_t row = 0; row < block.extent.rows; ++row) {
      const T* x = reinterpret_cast<const T*>(block.x.data + row * block.x.row_stride);
      const Terms terms = terms_of(all, row);
      // Stores come last, so that the compiler may interleave the vectors' arithmetic.
      const auto take = [&]<int Count>(int64_t at, F32(*sums)[2]) TW_INLINE_LAMBDA {
        F32 kept[Count];
        TW_UNROLL
        for (int i = 0; i < Count; ++i) {
          kept[i] = Pass::take(load(x + at + i * kLanes), terms, sums[i]);
        }
        if (!keeps) return;
        TW_UNROLL
        for (int i = 0; i < Count; ++i) store(block.exponentials[row] + at + i * kLanes, kept[i]);
      };
      const F32 start = splat(Pass::kStart);
      F32 sums[4][2] = {{start, start}, {start, start}, {start, start}, {start, start}};
      int64_t at = 0;
      for (; at + kPartialSums <= length; at += kPartialSums) {
        if (Pass::kPrefetches) prefetch_bytes(x + at, block.ahead, kPartialSums * sizeof(T));
        take.template operator()<4>(at, sums);
      }
      for (; at + kLanes <= length; at += kLanes) take.template operator()<1>(at, sums);
      if (at < length) {
        F32 more[2] = {sums[1][0], sums[1][1]};
        take.template operator()<1>(length - kLanes, &more);
        sums[1][0] = is_new ? more[0] : sums[1][0];
        sums[1][1] = is_new ? more[1] : sums[1][1];
      }
      TW_UNROLL
      for (int i = 0; i < Pass::kTotals; ++i) {
        totals[i][row] = Pass::merge_lanes(
            Pass::merge(Pass::merge(sums[0][i], sums[2][i]), Pass::merge(sums[1][i], sums[3][i])));
      }
    }
  }

  template <Formula Result, bool FromExponentials = false>
  static void write(const RowBlock& given, const RowTerms<PerRow>& all) {
    const RowBlock block = given;
    const int64_t last = block.extent.columns - kLanes;
    for (int64_t row = 0; row < block.extent.rows; ++row) {
      const T* x = reinterpret_cast<const T*>(block.x.data + row * block.x.row_stride);
      T* out = reinterpret_cast<T*>(block.out.data + row * block.out.row_stride);
      const Terms terms = terms_of(all, row);
      const auto result_at = [&](int64_t at) TW_INLINE_LAMBDA {
        return Result(FromExponentials ? load(block.exponentials[row] + at) : load(x + at), terms,
                      load(block.weight.data + (at & block.weight.mask)),
                      load(block.bias.data + (at & block.bias.mask)));
      };
      const auto write_from = [&]<bool Streams>(int64_t at) TW_INLINE_LAMBDA {
        for (; at + kLanes <= last; at += 2 * kLanes) {
          if (Streams) prefetch_bytes(x + at, block.ahead, 2 * kLanes * sizeof(T));
          store_two<true>(out + at, result_at(at), out + at + kLanes, result_at(at + kLanes),
                          Streams);
        }
        return at;
      };
      const F32 end = result_at(last);  // Before the rest, which may overwrite x.
      int64_t at = 0;
      if (block.streams) {
        const int64_t unaligned = (-reinterpret_cast<std::intptr_t>(out) & 15) / int64_t{sizeof(T)};
        for (; at < unaligned; at += kLanes) store(out + at, result_at(at));
        at = write_from.template operator()<true>(unaligned);
      } else {
        at = write_from.template operator()<false>(0);
      }
      if (at <= last) {
        put_bits(out + at, Stored<T>::encode(result_at(at)), block.streams);
        at += kLanes;
      }
      if (at < block.extent.columns) store(out + last, end);
    }
  }
};

// A lane for each row.
struct Across {
  TW_INLINE static Terms terms_of(const RowTerms<PerRow>& all, int64_t row) {
    return {load(all.scale + row), load(all.shift + row), load(all.centre + row),
            load(all.factor + row)};
  }

  TW_INLINE static float* column_of(const RowBlock& block, int64_t column) {
    return reinterpret_cast<float*>(block.x.data + column * block.x.column_stride);
  }

  // The partial sum that Along::reduce adds a column to.
  static int64_t partial_of(int64_t column, int64_t length) {
    if (length < kShortestAlong) return 0;
    if (column < round_down(length, kPartialSums)) return column % kPartialSums;
    return column < round_down(length, kLanes) ? column % kLanes : 2 * kLanes - (length - column);
  }

  template <class Pass>
  static void reduce(const RowBlock& given, const RowTerms<PerRow>& all, FloatRows totals) {
    const RowBlock block = given;
    const int64_t length = block.extent.columns;
    const int64_t rows = round_up(block.extent.rows, kLanes);
    const int64_t count = length < kShortestAlong ? 1 : kPartialSums;
    const bool keeps = Pass::kKeeps && block.exponentials.data != nullptr;
    const FloatRows partials{block.partials, Pass::kTotals * rows};
    for (int64_t at = 0; at < count * partials.stride; at += kLanes) {
      store(partials.data + at, splat(Pass::kStart));
    }
    for (int64_t column = 0; column < length; ++column) {
      float* x = column_of(block, column);
      float* partial = partials[partial_of(column, length)];
      const auto take = [&]<int Count>(int64_t first) TW_INLINE_LAMBDA {
        F32 sums[Count][2];
        F32 kept[Count];
        TW_UNROLL
        for (int i = 0; i < Count; ++i) {
          const int64_t row = first + i * kLanes;
          sums[i][0] = load(partial + row);
          if (Pass::kTotals > 1) sums[i][1] = load(partial + rows + row);
          kept[i] = Pass::take(load(x + row), terms_of(all, row), sums[i]);
        }
        TW_UNROLL
        for (int i = 0; i < Count; ++i) {
          const int64_t row = first + i * kLanes;
          store(partial + row, sums[i][0]);
          if (Pass::kTotals > 1) store(partial + rows + row, sums[i][1]);
          if (keeps) store(x + row, kept[i]);
        }
      };
      int64_t row = 0;
      for (; row + 4 * kLanes <= rows; row += 4 * kLanes) take.template operator()<4>(row);
      for (; row < rows; row += kLanes) take.template operator()<1>(row);
    }
    for (int64_t half = count / 2; half > 0; half /= 2) {
      for (int64_t at = 0; at < half * partials.stride; at += kLanes) {
        store(partials.data + at, Pass::merge(load(partials.data + at), load(partials[half] + at)));
      }
    }
    for (int i = 0; i < Pass::kTotals; ++i) std::copy_n(partials.data + i * rows, rows, totals[i]);
  }

  template <Formula Result, bool FromExponentials = false>
  static void write(const RowBlock& given, const RowTerms<PerRow>& all) {
    const RowBlock block = given;
    for (int64_t column = 0; column < block.extent.columns; ++column) {
      float* x = column_of(block, column);
      const F32 weight = splat(block.weight.data[column & block.weight.mask]);
      const F32 bias = splat(block.bias.data[column & block.bias.mask]);
      for (int64_t row = 0; row < block.extent.rows; row += kLanes) {
        store(x + row, Result(load(x + row), terms_of(all, row), weight, bias));
      }
    }
  }
};

template <class Way>
constexpr RowPasses kPasses{
    Way::template reduce<Maximum>,         Way::template reduce<Exponentials>,
    Way::template reduce<Squares>,         Way::template reduce<Moments>,
    Way::template write<softmax_of, true>, Way::template write<log_softmax_of>,
    Way::template write<rms_norm_of>,      Way::template write<layer_norm_of>};

}  // namespace

const RowPasses& passes_along(DType dtype) {
  return *visit_narrow_float(dtype, []<class T>() { return &kPasses<Along<T>>; });
}

const RowPasses& passes_across() { return kPasses<Across>; }

TW_TARGET_END
