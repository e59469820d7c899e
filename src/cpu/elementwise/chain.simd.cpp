// Sums and products need so little arithmetic that passing strips through the L1 cache would show.

#include "cpu/elementwise/kernels.hpp"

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

struct Chain {
  Link links[kMaxLinks];
  int size = 0;
  bool is_short_sum = false;  // Of two or three tensors.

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
    const auto combine = [&](auto with) TW_INLINE_LAMBDA {
      TW_UNROLL
      for (int i = 0; i < Vectors; ++i) results[i] = with(results[i], values[i]);
    };
    if (source.op == Op::add) {
      combine([](F32 a, F32 b) TW_INLINE_LAMBDA { return a + b; });
    } else if (source.op == Op::mul) {
      combine([](F32 a, F32 b) TW_INLINE_LAMBDA { return a * b; });
    } else {
      combine([](F32 a, F32 b) TW_INLINE_LAMBDA { return a - b; });
    }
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

// Sums of two or three tensors, the commonest chains, run with no branch at all: an operand that
// is constant along a row is read from a buffer, at an offset that is masked to zero.
template <class T, int Terms, bool Streams>
void sum_rows(const Chain& chain, const Plane* planes, Extent extent) {
  using Bits = typename Stored<T>::Bits;
  constexpr int kVectors = 4;
  Plane terms[Terms];
  int64_t masks[Terms];
  for (int i = 0; i < Terms; ++i) {
    terms[i] = planes[chain.links[i].tensor];
    masks[i] = terms[i].column_stride != 0 ? -1 : 0;
  }
  const Plane result = planes[0];
  for (int64_t row = 0; row < extent.rows; ++row) {
    Bits repeated[Terms][kVectors];
    const T* runs[Terms];
    TW_UNROLL
    for (int i = 0; i < Terms; ++i) {
      runs[i] = reinterpret_cast<const T*>(terms[i].data + row * terms[i].row_stride);
      if (masks[i] != 0) continue;
      const Bits value = read_as<LaneOf<Bits>>(runs[i]) - Bits{};
      TW_UNROLL
      for (Bits& vector : repeated[i]) vector = value;
      runs[i] = reinterpret_cast<const T*>(repeated[i]);
    }
    T* out = reinterpret_cast<T*>(result.data + row * result.row_stride);
    for (int64_t at = 0; at < extent.columns; at += kVectors * kLanes) {
      if (Streams)
        prefetch_bytes(runs[0] + (at & masks[0]), kPrefetchDistance, kVectors * sizeof(Bits));
      TW_UNROLL
      for (int lane = 0; lane < kVectors * kLanes; lane += kLanes) {
        F32 sum = load(runs[0] + (at & masks[0]) + lane);
        TW_UNROLL
        for (int i = 1; i < Terms; ++i) sum += load(runs[i] + (at & masks[i]) + lane);
        Streams ? stream_bits(out + at + lane, Stored<T>::encode(sum))
                : store(out + at + lane, sum);
      }
    }
  }
}

template <class T>
void run_tile(const Chain& chain, const Plane* planes, Extent extent, Stores stores) {
  if (chain.is_short_sum && extent.columns % (4 * kLanes) == 0) {
    const bool streams = can_stream(stores, planes[0].data) && planes[0].row_stride % 16 == 0;
    if (chain.size == 2)
      return (streams ? sum_rows<T, 2, true> : sum_rows<T, 2, false>)(chain, planes, extent);
    return (streams ? sum_rows<T, 3, true> : sum_rows<T, 3, false>)(chain, planes, extent);
  }
  Source<T> sources[kMaxLinks];
  for (int64_t row = 0; row < extent.rows; ++row) {
    for (int i = 0; i < chain.size; ++i) {
      const Link& link = chain.links[i];
      sources[i] = {nullptr, link.constant, link.op};
      if (link.tensor < 0) continue;
      const Plane& plane = planes[link.tensor];
      const auto* start = reinterpret_cast<const T*>(plane.data + row * plane.row_stride);
      if (plane.column_stride != 0) {
        sources[i].run = start;
      } else {
        typename Stored<T>::Bits first{};
        first[0] = read_as<LaneOf<decltype(first)>>(start);
        sources[i].value = Stored<T>::decode(first)[0];
      }
    }
    T* out = reinterpret_cast<T*>(planes[0].data + row * planes[0].row_stride);
    const std::span<const Source<T>> all(sources, chain.size);
    can_stream(stores, out) ? run_row<T, true>(all, out, extent.columns)
                            : run_row<T, false>(all, out, extent.columns);
  }
}

}  // namespace

const char* refuse_chain(const ElementwiseProblem& problem) {
  if (problem.results.size() != 1 || problem.overlaps_otherwise ||
      !Chain().parse(problem, problem.results[0])) {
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
  return nest.sizes[0] < 64 && nest.sizes[1] > 1 ? "rows must be at least 64 long" : nullptr;
}

void run_chain(const ElementwiseProblem& problem, Context& context) {
  Chain chain;
  chain.parse(problem, problem.results[0]);
  chain.is_short_sum = (chain.size == 2 || chain.size == 3) &&
                       std::all_of(chain.links, chain.links + chain.size, [](const Link& link) {
                         return link.op == Op::add && link.tensor >= 0;
                       });
  const Tiling tiling(problem.shape, problem.tensors, kTileElements, 64);
  const Stores stores = stores_for(problem, tiling);
  const auto run_typed =
      visit_narrow_float(problem.tensors[0]->dtype, []<class T>() { return &run_tile<T>; });
  tiling.share(context, tiling.workers(context, 0.03 * chain.size), [&](Range tiles, int) {
    tiling.walk(tiles, [&](const Plane* planes, Extent extent) {
      run_typed(chain, planes, extent, stores);
    });
    if (stores == Stores::streaming) finish_streaming();
  });
}

TW_TARGET_END
