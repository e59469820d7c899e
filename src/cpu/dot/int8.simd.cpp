// The tiles of the int8 units. One inner loop serves every unit and every format.

#include "cpu/dot/int8.hpp"

#include "cpu/dot/kernels.hpp"
#include "cpu/dot/one_row.hpp"
#include "cpu/dot/rounding.hpp"
#include "cpu/formats/formats.hpp"
#include "cpu/formats/panel.hpp"

TW_TARGET_BEGIN
namespace {

// A panel that is decoded as far as it can be: a byte for each code, and float32 scales and
// offsets. Formats of one kind share its kernels.
template <int GroupValues, bool HasStart, bool HasOffset>
struct ExpandedBlock {
  static constexpr int kValues = kRoundedValues;
  static constexpr int kGroupValues = GroupValues;
  static constexpr bool kHasStart = HasStart;
  static constexpr bool kHasOffset = HasOffset;
  static constexpr bool kIsExpanded = true;
  static constexpr int kScalesAt = kValues;
  static constexpr int kOffsetAt = kScalesAt + 4 * kValues / GroupValues;
  static constexpr int kBytes = kOffsetAt + (HasOffset ? 4 : 0);

  TW_INLINE static U32 codes(BlockLanes block, unsigned group, int step) {
    return block.word(group * GroupValues + 4 * step);
  }
  TW_INLINE static F32 scale(BlockLanes block, unsigned group) {
    return block.field<F32>(kScalesAt + 4 * group);
  }
  TW_INLINE static F32 offset(BlockLanes block, unsigned /*group*/) {
    return block.field<F32>(kOffsetAt);
  }
};

// The same view of a format's own bytes. A value is scale·(code - middle) + offset.
template <class Unit, DType Type>
struct StoredPanelBlock {
  using Format = BlockFormat<Type>;
  static constexpr Codes kCodes = Format::kCodes;
  static constexpr int kValues = values_in(Type);
  static constexpr int kGroupValues = kCodes.group;
  static constexpr bool kHasStart = Unit::kStartsAlways || kCodes.middle != 0;
  static constexpr bool kHasOffset = kCodes.has_minimum;
  static constexpr int kBytes = size_of(Type);
  static constexpr bool kIsExpanded = false;
  using Expanded = ExpandedBlock<kGroupValues, kHasStart, kHasOffset>;
  static_assert(Unit::serves(kCodes) && (!kHasOffset || kGroupValues == kRoundedValues));

  TW_INLINE static U32 codes(BlockLanes block, unsigned group, int step) {
    return Unit::weights(Format::codes(block, group, step));
  }
  TW_INLINE static F32 scale(BlockLanes block, unsigned group) {
    const F32 scale = Format::scale(block, group);
    if constexpr (requires { Format::kScaleOfNan; })
      return scale == Format::kScaleOfNan ? splat(NAN) : scale;
    return scale;
  }
  TW_INLINE static F32 offset(BlockLanes block, unsigned group) {
    const F32 minimum = Format::minimum(block, group);
    return kCodes.middle == 0 ? -minimum : scale(block, group) * float{kCodes.middle} - minimum;
  }
};

template <class Unit, class Block, int Height>
struct Int8Tile {
  const typename Unit::Group* x[Height];
  F32 sums[Height][kPanelVectors];

  template <class Visitor>
  TW_INLINE static void for_each(Visitor visit) {
    TW_UNROLL
    for (int i = 0; i < Height * kPanelVectors; ++i) visit(i / kPanelVectors, i % kPanelVectors);
  }

  // Adds one group of a block, whose first value is in x's group number `first`.
  TW_INLINE void add_group(const std::byte* block, unsigned group, int64_t first) {
    // Groups share words of codes. Loading them again is cheaper than spilling them.
    const std::byte* codes =
        Height > 1 && Block::kValues > kRoundedValues ? opaque(block + group) - group : block;
    constexpr int kSteps = Block::kGroupValues / 4;
    constexpr int kParts = kRoundedValues / Block::kGroupValues;
    const int64_t at = first + group / kParts;
    const int part = group % kParts;
    using Sum = typename Unit::Sum;
    Sum whole[Height][kPanelVectors];
    for_each([&](int row, int vector) TW_INLINE_LAMBDA {
      whole[row][vector] = bit_cast<Sum>(I32{} + (Block::kHasStart ? x[row][at].starts[part] : 0));
    });
    TW_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const U32 weights[] = {Block::codes({codes, 0}, group, step),
                             Block::codes({codes, 1}, group, step)};
      for_each([&](int row, int vector) TW_INLINE_LAMBDA {
        Sum& sum = whole[row][vector];
        sum = Unit::add(sum, weights[vector], x[row][at], part * kSteps + step);
        keep_in_register(sum);
      });
    }
    const F32 scales[] = {Block::scale({block, 0}, group), Block::scale({block, 1}, group)};
    for_each([&](int row, int vector) TW_INLINE_LAMBDA {
      F32& sum = sums[row][vector];
      sum = fma(convert<F32>(Unit::total(whole[row][vector])), scales[vector] * x[row][at].scale,
                sum);
      if constexpr (Block::kHasOffset)
        sum = fma(Block::offset({block, vector}, group), splat(x[row][at].sum), sum);
    });
  }
};

template <class Unit, class Block, int Height>
[[gnu::noinline]] void multiply_int8_tile(const PanelWork& work, int64_t first, int64_t blocks) {
  Int8Tile<Unit, Block, Height> tile;
  tile.for_each([&](int row, int vector) TW_INLINE_LAMBDA {
    tile.x[row] =
        reinterpret_cast<const typename Unit::Group*>(work.x[first + row] + work.x_offset);
    const float* total = work.sums[first + row] + work.column + vector * kLanes;
    tile.sums[row][vector] = work.adds ? load(total) : F32{};
  });
  const std::byte* block = work.panel;
  Streams streams = *work.streams;
  constexpr int kRounded = Block::kValues / kRoundedValues;
  // The loop's body must fit in the CPU's cache of decoded instructions.
  constexpr int kUnrolled = std::min(Block::kValues, Height == 1 ? 256 : 64);
  for (int64_t at = 0; at < blocks * kRounded; at += kRounded) {
    TW_PRAGMA(GCC unroll 1)
    for (int start = 0; start < Block::kValues; start += kUnrolled) {
      TW_UNROLL
      for (int value = 0; value < kUnrolled; value += Block::kGroupValues) {
        if (value % kRoundedValues == 0) {
          Block::kIsExpanded ? work.ahead->fetch()
                             : streams.fetch<Block::kBytes * kPanelColumns / kRounded>();
        }
        // Written so that the compiler sees the group's low bits.
        constexpr int kGroups = kUnrolled / Block::kGroupValues;
        tile.add_group(block, unsigned(start) / kUnrolled * kGroups | value / Block::kGroupValues,
                       at);
      }
    }
    block += Block::kBytes * kPanelColumns;
  }
  if (!Block::kIsExpanded) *work.streams = streams;
  tile.for_each([&](int row, int vector) TW_INLINE_LAMBDA {
    store(work.sums[first + row] + work.column + vector * kLanes, tile.sums[row][vector]);
  });
}

// A step of the work is BlocksInStep blocks. The last tile may take spare rows.
template <class Unit, class Block, int Most, int BlocksInStep>
void multiply_int8(const PanelWork& work) {
  const int64_t blocks = work.steps * BlocksInStep;
  if (Block::kIsExpanded)
    work.ahead->spread_over(ceil_div(work.rows, Most) * blocks * Block::kValues / kRoundedValues);
  for (int64_t first = 0; first < work.rows; first += Most) {
    const int64_t left = work.rows - first;
    if (left > Most) {
      for (int row = Most; row < std::min<int64_t>(left, 2 * Most); ++row) {
        prefetch_sums(work, first + row);
      }
    }
    const auto tile = left == 1   ? multiply_int8_tile<Unit, Block, 1>
                      : left == 2 ? multiply_int8_tile<Unit, Block, 2>
                      : left <= 4 ? multiply_int8_tile<Unit, Block, 4>
                                  : multiply_int8_tile<Unit, Block, Most>;
    tile(work, first, blocks);
  }
}

template <class Block>
void expand_blocks(const std::byte* panel, int64_t blocks, std::byte* expanded) {
  using Expanded = typename Block::Expanded;
  constexpr int kParts = kRoundedValues / Block::kGroupValues;
  for (; blocks > 0; --blocks, panel += Block::kBytes * kPanelColumns) {
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      const BlockLanes block{panel, vector};
      TW_UNROLL
      for (int group = 0; group < Block::kValues / Block::kGroupValues; ++group) {
        const auto put = [&](int offset, auto value) TW_INLINE_LAMBDA {
          offset += group / kParts * Expanded::kBytes;
          store_bits(expanded + offset * kPanelColumns + vector * kVectorBytes, value);
        };
        TW_UNROLL
        for (int step = 0; step < Block::kGroupValues / 4; ++step) {
          put(group % kParts * Block::kGroupValues + 4 * step, Block::codes(block, group, step));
        }
        put(Expanded::kScalesAt + group % kParts * 4, Block::scale(block, group));
        if constexpr (Block::kHasOffset) put(Expanded::kOffsetAt, Block::offset(block, group));
      }
    }
    expanded += Block::kValues / kRoundedValues * Expanded::kBytes * kPanelColumns;
  }
}

template <DType Type>
void interleave_format(const Matrix& weights, Extent extent, std::byte* panel, Streams& streams) {
  Streams own = streams;
  interleave_blocks<Type>(
      weights, extent.rows, extent.columns / values_in(Type), panel, [&own]() TW_INLINE_LAMBDA {
        own.fetch<round_up(size_of(Type) * kLanes / BlockFields<Type>::kPieces, 4)>();
      });
  streams = own;
}

template <class Unit, DType Type>
constexpr decltype(DotKernels::multiply_one) one_row_kernel() {
  constexpr bool kHasDots = std::is_same_v<Unit, ByteDots<Unit::kStartsAlways>>;
  if constexpr (kLanes == 16 && kHasDots && requires { &BlockFormat<Type>::row_codes; }) {
    return OneRow<Unit, Type>::multiply;
  }
  return nullptr;
}

template <class Unit, DType Type>
const DotKernels& int8_kernels() {
  using Block = StoredPanelBlock<Unit, Type>;
  constexpr int kGroups = Block::kValues / kRoundedValues;
  constexpr int64_t kDepth = std::min(1024, 16384 / kPanelColumns);
  static_assert(kDepth / kRoundedValues * Block::Expanded::kBytes * kPanelColumns <=
                kMostPanelBytes);
  static constexpr DotKernels kKernels{
      .step_values = Block::kValues,
      .step_bytes = Block::kBytes,
      .x_step_bytes = kGroups * sizeof(typename Unit::Group),
      .depth = kDepth,
      .nanoseconds = 0.07 / kLanes,
      .x_dtype = DType::i8,
      .load_x = nullptr,
      .round_x = round_for<Unit, Block::kGroupValues, Block::kCodes.middle>,
      .interleave = interleave_format<Type>,
      .multiply_few = multiply_int8<Unit, Block, kFewRows, 1>,
      .expand = expand_blocks<Block>,
      .multiply_many = multiply_int8<Unit, typename Block::Expanded, Unit::kTileRows, kGroups>,
      .multiply_one = one_row_kernel<Unit, Type>()};
  return kKernels;
}

template <DType Type>
using PairsFor = std::conditional_t<BlockFormat<Type>::kCodes.are_signed(), WidePairs, NarrowPairs>;

// Without the instruction nobody asks, and nothing more is compiled.
template <DType Type>
using DotsFor =
    std::conditional_t<kByteDotsNeed == kNeverPresent, PairsFor<Type>,
                       ByteDots<BlockFormat<Type>::kCodes.are_signed() && !kByteDotsAreSigned>>;

template <class Unit>
double keep_busy(int64_t rounds) {
  constexpr int kChains = 12;
  volatile std::uint32_t seed = 1;
  RoundedGroup x{};
  write_as(x.codes, std::uint32_t{seed});
  const U32 stored = U32{} + seed;
  typename Unit::Sum chains[kChains]{};
  for (int64_t round = 0; round < rounds; ++round) {
    TW_UNROLL
    for (auto& chain : chains) {
      chain = Unit::add(chain, *static_cast<const volatile U32*>(&stored), x, 0);
      keep_in_register(chain);
    }
  }
  TW_UNROLL
  for (const auto chain : chains) seed = chain[0];
  return 2.0 * kVectorBytes * kChains * static_cast<double>(rounds);
}

}  // namespace

const DotKernels& byte_pair_kernels(DType weights) {
  return visit_format(weights,
                      []<DType Type>() -> auto& { return int8_kernels<PairsFor<Type>, Type>(); });
}

const DotKernels& byte_dot_kernels(DType weights) {
  return visit_format(weights,
                      []<DType Type>() -> auto& { return int8_kernels<DotsFor<Type>, Type>(); });
}

double probe_int8(int64_t rounds) {
  return can_use(kByteDotsNeed) ? keep_busy<DotsFor<DType::q4_0>>(rounds)
                                : keep_busy<NarrowPairs>(rounds);
}

TW_TARGET_END
