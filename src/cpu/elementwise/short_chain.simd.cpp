// The commonest chains run with no branch on their links.

#include "cpu/elementwise/chain.hpp"
#include "cpu/elementwise/spread.hpp"

TW_TARGET_BEGIN
namespace {

template <class T, unsigned Dense, Op... Ops>
void run_short_chain(const Chain& chain, const Plane* planes, Extent extent, Stores stores,
                     bool is_large) {
  constexpr Op kOps[] = {Op::add, Ops...};
  constexpr int kLinks = std::size(kOps);
  constexpr int64_t kStep = Spread<T>::kElements;
  const int64_t last = extent.columns - kStep;
  const int64_t last_alone = last % kStep == 0 ? last : last - kStep;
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
    int64_t at = 0;
    if (can_stream(stores, out)) {
      for (; at <= last_alone; at += kStep) stream_bits(out + at, result_at(at, true));
    } else if (is_large) {
      for (; at <= last_alone; at += kStep) {
        prefetch(out + at, kPrefetchDistance);
        store_bits(out + at, result_at(at, true));
      }
    }
    for (; at + kStep <= last_alone; at += 2 * kStep) {
      const U32 results[]{result_at(at), result_at(at + kStep)};
      store_bits(out + at, results[0]);
      store_bits(out + at + kStep, results[1]);
    }
    if (at <= last_alone) store_bits(out + at, result_at(at));
    if (last_alone < last) {
      // The last two vectors overlap, so both are computed before an in-place row changes.
      const int64_t before = round_down(last, kStep);
      const U32 results[]{result_at(before), result_at(last)};
      store_bits(out + before, results[0]);
      store_bits(out + last, results[1]);
    }
  }
}

template <class T, Op... Ops, unsigned... Pattern>
ChainTile short_chain_of(unsigned dense, std::integer_sequence<unsigned, Pattern...> /*all*/) {
  static constexpr ChainTile kTiles[] = {nullptr, run_short_chain<T, Pattern + 1, Ops...>...};
  return kTiles[dense];
}

template <class T>
ChainTile find_short_chain(const Chain& chain, unsigned dense) {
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

ChainTile short_chain_for(const Chain& chain, DType dtype, unsigned dense) {
  if (chain.size < 2 || chain.calls() > 0) return nullptr;
  return visit_narrow_float(dtype, [&]<class T>() { return find_short_chain<T>(chain, dense); });
}

TW_TARGET_END
