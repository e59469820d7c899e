// Sums and products need so little arithmetic that passing strips through the L1 cache would show.

#include "cpu/elementwise/chain.hpp"

TW_TARGET_BEGIN
namespace {

constexpr int64_t kTileElements = 8192;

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

}  // namespace

const char* refuse_chain(const ElementwiseProblem& problem) {
  Chain chain;
  if (problem.results.size() != 1 || !chain.parse(problem, problem.results[0])) {
    return "the expression must be one chain of +, - and * on floats";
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
  const DType dtype = problem.tensors[0]->dtype;
  const Stores stores =
      stores_for_rows(stores_for(problem, tiling), tiling.largest().columns * size_of(dtype));
  unsigned dense = 0;
  for (int i = 0; i < chain.size; ++i) {
    const int tensor = chain.links[i].tensor;
    dense |= tensor >= 0 && tiling.column_stride(tensor) != 0 ? 1U << i : 0;
  }
  const ChainTile any =
      visit_narrow_float(dtype, []<class T>() -> ChainTile { return run_any_chain<T>; });
  const ChainTile quick = short_chain_for(chain, dtype, dense);
  const std::array tiles_by_length{any, quick != nullptr ? quick : any};
  tiling.share(context, tiling.workers(context, 0.03 * chain.size), [&](Range tiles, int) {
    tiling.walk(tiles, [&](const Plane* planes, Extent extent) {
      tiles_by_length[extent.columns >= 2 * kLanes ? 1 : 0](chain, planes, extent, stores);
    });
    if (stores == Stores::streaming) finish_streaming();
  });
}

TW_TARGET_END
