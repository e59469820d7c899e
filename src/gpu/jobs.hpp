// What the host tells a GPU kernel. These are plain bytes, with no padding left to the compiler, so
// that shaders can declare them too; test_shader_layouts.py compares the two. Strides count bytes.
#pragma once

#include "core/arithmetic.hpp"
#include "tilewright/expression.hpp"

namespace tilewright::gpu {

using Address = std::uint64_t;
using std::int32_t;
using std::uint32_t;

inline constexpr int kWidestAccess = 16;

// n / size = (the high word of n·multiplier + n) >> shift, for n below 2^31.
struct Divisor {
  uint32_t multiplier;
  uint32_t shift;
};

// Numbers the items of some nested loops. The innermost comes first.
struct Walk {
  int64_t count;
  int64_t sizes[kMaxRank];
  Divisor divisors[kMaxRank];
  int32_t rank;
  int32_t is_wide;  // Whether count needs 64 bits.
};

// How an operand's neighbours along the innermost axis can be read.
enum class Access : int32_t { scattered, repeated, aligned };

// A tensor within a walk.
struct Strided {
  Address data;
  int64_t strides[kMaxRank];
  int32_t dtype;
  Access access;
};

// Where a kernel reports bad data. The host can read it at any time.
struct Fault {
  enum class Kind : int32_t { none, index, page, length, offsets, cut_short, misfit };
  int64_t value;
  int64_t bound;  // For a misfit, the dtype.
  Kind kind;
};

// One instruction of an elementwise program. Its value is left in registers for the next, and is
// also kept in a slot if a later one needs it.
struct Step {
  enum class Kind : std::uint8_t { load, constant, cast, checked_cast, apply, store };
  static constexpr std::int16_t kNoSlot = -1;  // As an argument: the previous step's value.

  Kind kind;
  Op op;
  DType dtype;  // Of the tensor, or to cast to.
  DType from;   // The compute type of the arguments.
  std::int16_t slot;
  std::int16_t arguments[3];
  int32_t tensor;
  std::uint64_t constant;
};

// An item of the walk is `lanes` neighbours in a row.
struct ElementwiseJob {
  static constexpr int kOwnSteps = 48;  // The whole job must fit in 4 KiB.

  Walk walk;
  int64_t columns;
  int32_t lanes;
  int32_t word_size;  // 8 if any value needs that, else 4.
  int32_t slots;
  int32_t step_count;
  int32_t needs_float64, unused;
  Address long_program;  // Replaces `steps` unless it is zero.
  Step steps[kOwnSteps];
  Strided tensors[kMaxFusedTensors];
  Address fault;
};

// Dense elements at aligned addresses: bytes, or a conversion among float32 and the 16-bit floats.
struct ContiguousJob {
  Address from, to;
  int64_t count;
  int32_t from_dtype, to_dtype;
};

// An item of the walk is a tile. Axis 0 is dense in `to`, and axis 1 in `from`. The strides are
// those of elements.
struct TransposeJob {
  static constexpr int kSide = 32;
  Walk walk;
  Strided to, from;
  int64_t columns, rows;
};

// An item of the walk is 32 values.
struct BlocksJob {
  Walk walk;
  Strided to, from;
  int64_t to_stride, from_stride;  // Between the values of a side that is not quantised.
};

struct GatherJob {
  Walk walk;
  Strided values, table, index;
  int64_t bound;
  int64_t entry_stride;  // The table's, along the indexed axis.
  Address fault;
  int64_t size;  // Of an item, which is up to 16 bytes of a row if the index names whole rows.
};

// A scatter is ordered without locks. Each destination first finds its updates, in `heads`: the
// last one, or for a reduction a list of all, through `links`. One thread then applies them.
struct ScatterJob {
  enum class Pass : int32_t { clear, link, sort, apply };

  Walk walk;
  Strided values, table, index;
  Strided heads, links;  // int32, and pairs of int32: the next update, and the list's first.
  Strided position;      // Its addresses are the coordinate along the indexed axis.
  int64_t bound;
  int64_t table_stride, heads_stride, values_stride, links_stride;  // Along that axis.
  std::uint64_t constant;                                           // If values has no data.
  Address fault;
  int64_t size;  // As for a gather.
  Pass pass;
  int32_t reduce;
  int64_t longest_list;  // That the indices could make.
};

// A scatter through running totals, which have the table's compute type. `open` starts them from
// the elements that the updates name, and `close` writes them back. Between those, `join` applies
// the updates by atomics and `count` counts them, in any order. The totals may be the table itself.
struct TotalsJob {
  enum class Pass : int32_t { open, join, count, close };

  Walk walk;
  Strided values, table, index, totals;
  Strided counts;  // uint32, for a mean.
  int64_t bound;
  int64_t table_stride, totals_stride, counts_stride;  // Along the indexed axis.
  std::uint64_t constant;                              // If values has no data.
  Address fault;
  Pass pass;
  int32_t reduce;
  // Whether totals are floats held as integers of the same order, with NaN at the winning end.
  int32_t has_keys;
  int32_t unused;
};

// Blocks sum their samples into pairs of float64, loss and weight, which one thread then adds up.
struct LossJob {
  enum class Pass : int32_t { sum, total, gradient };
  static constexpr int kMostBlocks = 256;

  Walk walk;
  Strided target, scores, losses;
  Address weights;
  int64_t weight_stride, class_stride, classes, ignored;
  Address sums;
  Address fault;
  Pass pass;
  int32_t reduction;
  int32_t is_backward;
  int32_t blocks;
};

inline constexpr int kMaxBatchRank = kMaxRank - 3;

// [batch..., heads, rows, columns]. It is absent if it has no data.
struct Operand {
  Address data;
  int64_t batch_strides[kMaxBatchRank];
  int64_t head_stride, row_stride, column_stride, page_stride;
  int32_t dtype;
  int32_t is_aligned;  // Whether every row is dense and starts on a multiple of 16 bytes.
};

// A block takes `tile` queries of one K/V head, numbered row by row with the group's heads
// innermost, and one of `splits` ranges of their keys.
struct AttentionJob {
  Operand q, k, v, out, lse, mask, alibi_slopes, sinks, biases[2];
  Operand q_offsets, kv_offsets, kv_lengths, page_table;
  int64_t batch[kMaxBatchRank];
  int64_t entries;
  int64_t tiles;  // Of one entry, or of all if they are packed.
  int64_t rows, keys, pages, most_rows, most_keys;
  int64_t left, right, first_position;
  // With several splits, the unfinished softmaxes: float32 [split][state], and [dv] for the values.
  int64_t states;
  Address state_values, state_maxes, state_sums;
  Address fault;
  Divisor page_divisor;
  int32_t page_size, has_first_position;
  int32_t heads, kv_heads, d, dv;
  int32_t tile, splits;
  float scale, softcap;
  int32_t has_addends;  // Biases, ALiBi or a mask.
  int32_t may_hide_keys;
  int32_t parts;  // The splits that the finishing kernel merges.
  int32_t unused;

  int64_t blocks() const { return tiles * splits * kv_heads * (q_offsets.data != 0 ? 1 : entries); }
  // The most keys that the queries of one tile could see.
  int64_t reach() const {
    return std::clamp<int64_t>(left + right + tile, 0, std::min(keys, most_keys));
  }
};

}  // namespace tilewright::gpu
