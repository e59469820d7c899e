// Sums and products need so little arithmetic that passing strips through the L1 cache would show.

#include <cmath>

#include "cpu/elementwise/kernels.hpp"
#include "cpu/simd/shuffle.hpp"

TW_TARGET_BEGIN
namespace {

constexpr int kMaxLinks = 8;
constexpr int64_t kTileElements = 8192;

// One operand, and how it joins all before it.
struct Link {
  Op op;
  int tensor;  // Negative for a constant.
  float constant;
};

template <class T>
TW_INLINE T* row_of(const Plane& plane, int64_t row) {
  return reinterpret_cast<T*>(plane.data + row * plane.row_stride);
}

template <class T>
TW_INLINE F32 repeat(const T* element) {
  using Bits = typename Stored<T>::Bits;
  return Stored<T>::decode(read_as<LaneOf<Bits>>(element) - Bits{});
}

TW_INLINE F32 join_link(Op op, F32 a, F32 b) {
  return op == Op::add ? a + b : op == Op::mul ? a * b : a - b;
}

struct Chain {
  Link links[kMaxLinks];
  int size = 0;

  // Returns false if the value of the instruction is no chain.
  bool parse(const ElementwiseProblem& problem, int number) {
    const Instruction& step = problem.program[number];
    if (step.kind != Instruction::Kind::apply) return add_leaf(step, Op::add);
    return (step.op == Op::add || step.op == Op::sub || step.op == Op::mul) &&
           parse(problem, step.arguments[0]) &&
           add_leaf(problem.program[step.arguments[1]], step.op);
  }

  bool add_leaf(const Instruction& leaf, Op op) {
    if (size == kMaxLinks || compute_type(leaf.dtype) != DType::f32) return false;
    if (leaf.kind == Instruction::Kind::constant) {
      if (std::isnan(leaf.constant.real())) return false;  // Its low bits could upset Spread.
      links[size++] = {op, -1, static_cast<float>(leaf.constant.real())};
    } else if (leaf.kind == Instruction::Kind::load) {
      links[size++] = {op, leaf.arguments[0], 0};
    } else {
      return false;
    }
    return true;
  }
};

// A link within one row: a dense run, or one value.
template <class T>
struct Source {
  const T* run;
  float value;
  Op op;
};

template <int Vectors, class T, class Load>
TW_INLINE void fetch(const Source<T>& source, int64_t at, Load load_run, F32 (&values)[Vectors]) {
  if (source.run == nullptr) {
    TW_UNROLL
    for (F32& value : values) value = splat(source.value);
    return;
  }
  TW_UNROLL
  for (int i = 0; i < Vectors; ++i) values[i] = load_run(source.run + at + i * kLanes, i);
}

template <int Vectors, class T, class Load>
TW_INLINE void evaluate(std::span<const Source<T>> sources, int64_t at, Load load_run,
                        F32 (&results)[Vectors]) {
  fetch(sources[0], at, load_run, results);
  for (const Source<T>& source : sources.subspan(1)) {
    F32 values[Vectors];
    fetch(source, at, load_run, values);
    const auto combine = [&](Op op) TW_INLINE_LAMBDA {
      TW_UNROLL
      for (int i = 0; i < Vectors; ++i) results[i] = join_link(op, results[i], values[i]);
    };
    source.op == Op::add   ? combine(Op::add)
    : source.op == Op::mul ? combine(Op::mul)
                           : combine(Op::sub);
  }
}

// Enough vectors at a time to hide the branches on the links.
template <class T, bool Streams>
TW_INLINE void run_row(std::span<const Source<T>> sources, T* out, int64_t columns) {
  constexpr int kVectors = kRegisters / 4;
  const auto load_whole = [](const T* run, int vector) TW_INLINE_LAMBDA {
    if (Streams && vector * kLanes * sizeof(T) % kCacheLine == 0) prefetch(run, kPrefetchDistance);
    return load(run);
  };
  const auto put = [&](int64_t at, F32 value) TW_INLINE_LAMBDA {
    Streams ? stream_bits(out + at, Stored<T>::encode(value)) : store(out + at, value);
  };
  int64_t at = 0;
  for (; at + kVectors * kLanes <= columns; at += kVectors * kLanes) {
    F32 results[kVectors];
    evaluate(sources, at, load_whole, results);
    TW_UNROLL
    for (int i = 0; i < kVectors; ++i) put(at + i * kLanes, results[i]);
  }
  F32 result[1];
  for (; at + kLanes <= columns; at += kLanes) {
    evaluate(sources, at, load_whole, result);
    put(at, result[0]);
  }
  if (const int64_t rest = columns - at; rest > 0) {
    evaluate(
        sources, at, [rest](const T* run, int) TW_INLINE_LAMBDA { return load_first(run, rest); },
        result);
    store_first(out + at, result[0], rest);
  }
}

template <class T>
void run_any_chain(const Chain& chain, const Plane* planes, Extent extent, Stores stores) {
  Source<T> sources[kMaxLinks];
  for (int64_t row = 0; row < extent.rows; ++row) {
    for (int i = 0; i < chain.size; ++i) {
      const Link& link = chain.links[i];
      sources[i] = {nullptr, link.constant, link.op};
      if (link.tensor < 0) continue;
      const T* start = row_of<T>(planes[link.tensor], row);
      if (planes[link.tensor].column_stride != 0) {
        sources[i].run = start;
      } else {
        sources[i].value = repeat(start)[0];
      }
    }
    T* out = row_of<T>(planes[0], row);
    const std::span<const Source<T>> all(sources, chain.size);
    can_stream(stores, out) ? run_row<T, true>(all, out, extent.columns)
                            : run_row<T, false>(all, out, extent.columns);
  }
}

// The elements that fill one vector in memory, as float32 in whichever order is quickest.
template <class T>
struct Spread {
  static constexpr int kParts = 4 / sizeof(T);
  F32 parts[kParts];

  TW_INLINE static Spread read(const T* run) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      const U32 pairs = load_bits<U32>(run);
      return {bit_cast<F32>(pairs << 16), bit_cast<F32>(pairs & 0xffff0000U)};
    } else if constexpr (kParts == 2) {
      return {load(run), load(run + kLanes)};
    } else {
      return {load(run)};
    }
  }

  TW_INLINE U32 bits() const {
    if constexpr (std::is_same_v<T, BFloat16>) {
      // A NaN that comes of bfloat16 arithmetic has no low bits, so rounding leaves it alone.
      const auto rounded = [](F32 part) TW_INLINE_LAMBDA {
        return bit_cast<U32>(part) + 0x7fffU + (bit_cast<U32>(part) >> 16 & 1U);
      };
      return rounded(parts[0]) >> 16 | (rounded(parts[1]) & 0xffff0000U);
    } else if constexpr (kParts == 2) {
      return concatenate(to_float16(parts[0]), to_float16(parts[1]));
    } else {
      return bit_cast<U32>(parts[0]);
    }
  }
};

// The commonest chains run with no branch on their links. `Dense` has a bit for each link that is
// not constant along the rows, which fill at least one vector.
template <class T, unsigned Dense, Op... Ops>
void run_short_chain(const Chain& chain, const Plane* planes, Extent extent, Stores stores) {
  constexpr Op kOps[] = {Op::add, Ops...};
  constexpr int kLinks = std::size(kOps);
  constexpr int kStep = kVectorBytes / sizeof(T);
  const int64_t last = extent.columns - kStep;
  const Plane result = planes[0];
  Plane operands[kLinks] = {};
  F32 values[kLinks] = {};
  TW_UNROLL
  for (int i = 0; i < kLinks; ++i) {
    const Link& link = chain.links[i];
    values[i] = splat(link.constant);
    if (link.tensor >= 0) operands[i] = planes[link.tensor];
  }
  for (int64_t row = 0; row < extent.rows; ++row) {
    const T* runs[kLinks] = {};
    TW_UNROLL
    for (int i = 0; i < kLinks; ++i) {
      runs[i] = row_of<T>(operands[i], row);
      if ((Dense >> i & 1) == 0 && runs[i] != nullptr) values[i] = repeat(runs[i]);
    }
    const auto result_at = [&](int64_t at, bool prefetches = false) TW_INLINE_LAMBDA {
      Spread<T> joined{};
      TW_UNROLL
      for (int i = 0; i < kLinks; ++i) {
        const bool is_dense = (Dense >> i & 1) != 0;
        if (prefetches && is_dense) prefetch(runs[i] + at, kPrefetchDistance);
        const Spread<T> own = is_dense ? Spread<T>::read(runs[i] + at) : Spread<T>{};
        TW_UNROLL
        for (int part = 0; part < Spread<T>::kParts; ++part) {
          const F32 value = is_dense ? own.parts[part] : values[i];
          joined.parts[part] = i == 0 ? value : join_link(kOps[i], joined.parts[part], value);
        }
      }
      return joined.bits();
    };
    T* out = row_of<T>(result, row);
    // It overlaps the vector before it, so it is computed before an in-place row changes.
    const U32 ragged_end = extent.columns % kStep != 0 ? result_at(last) : U32{};
    int64_t at = 0;
    if (can_stream(stores, out)) {
      for (; at <= last; at += kStep) stream_bits(out + at, result_at(at, true));
    }
    for (; at + kStep <= last; at += 2 * kStep) {
      store_bits(out + at, result_at(at));
      store_bits(out + at + kStep, result_at(at + kStep));
    }
    if (at <= last) store_bits(out + at, result_at(at));
    if (extent.columns % kStep != 0) store_bits(out + last, ragged_end);
  }
}

using ChainTile = void (*)(const Chain& chain, const Plane* planes, Extent extent, Stores stores);

template <class T, Op... Ops, unsigned... Pattern>
ChainTile short_chain_of(unsigned dense, std::integer_sequence<unsigned, Pattern...> /*all*/) {
  static constexpr ChainTile kTiles[] = {nullptr, run_short_chain<T, Pattern + 1, Ops...>...};
  return kTiles[dense];
}

// Null unless the chain is one op, a sum of three, or x·a + b.
template <class T>
ChainTile short_chain_for(const Chain& chain, unsigned dense) {
  const Op op = chain.links[1].op;
  if (chain.size == 2) {
    constexpr std::make_integer_sequence<unsigned, 3> kAll;
    if (op == Op::add) return short_chain_of<T, Op::add>(dense, kAll);
    return op == Op::mul ? short_chain_of<T, Op::mul>(dense, kAll)
                         : short_chain_of<T, Op::sub>(dense, kAll);
  }
  if (chain.size != 3 || chain.links[2].op != Op::add) return nullptr;
  if (op == Op::add)
    return short_chain_of<T, Op::add, Op::add>(dense, std::make_integer_sequence<unsigned, 7>{});
  return op == Op::mul && dense == 1 ? run_short_chain<T, 1, Op::mul, Op::add> : nullptr;
}

}  // namespace

const char* refuse_chain(const ElementwiseProblem& problem) {
  Chain chain;
  if (problem.results.size() != 1 || problem.overlaps_otherwise ||
      !chain.parse(problem, problem.results[0])) {
    return "the expression must be one chain of +, - and * on floats, in place or apart";
  }
  const DType dtype = problem.tensors[0]->dtype;
  const LoopNest nest(problem.shape, problem.tensors);
  for (int i = 0; i < nest.operands; ++i) {
    const int64_t stride = nest.strides[i][0];
    if (problem.tensors[i]->dtype != dtype || compute_type(dtype) != DType::f32 ||
        (stride != 0 && stride != size_of(dtype))) {
      return "tensors must share a dtype, and be dense or broadcast along the result's rows";
    }
  }
  const int64_t shortest_row = chain.size <= 3 ? 2 * kLanes : 64;
  return nest.sizes[0] < shortest_row && nest.sizes[1] > 1 ? "the rows are too short" : nullptr;
}

void run_chain(const ElementwiseProblem& problem, Context& context) {
  Chain chain;
  chain.parse(problem, problem.results[0]);
  const Tiling tiling(problem.shape, problem.tensors, kTileElements, 0);
  const Stores stores = stores_for_rows(problem, tiling);
  unsigned dense = 0;
  for (int i = 0; i < chain.size; ++i) {
    const int tensor = chain.links[i].tensor;
    dense |= tensor >= 0 && tiling.column_stride(tensor) != 0 ? 1U << i : 0;
  }
  const auto [any, quick] = visit_narrow_float(problem.tensors[0]->dtype, [&]<class T>() {
    return std::pair<ChainTile, ChainTile>(
        run_any_chain<T>, chain.size > 1 ? short_chain_for<T>(chain, dense) : nullptr);
  });
  const std::array tiles_by_length{any, quick != nullptr ? quick : any};
  tiling.share(context, tiling.workers(context, 0.03 * chain.size), [&](Range tiles, int) {
    tiling.walk(tiles, [&](const Plane* planes, Extent extent) {
      tiles_by_length[extent.columns >= 2 * kLanes ? 1 : 0](chain, planes, extent, stores);
    });
    if (stores == Stores::streaming) finish_streaming();
  });
}

TW_TARGET_END
