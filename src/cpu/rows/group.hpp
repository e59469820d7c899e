// Runs passes over a group of rows of any length and layout: cuts them into chunks, and brings each
// chunk into the form that the passes need.
#pragma once

#include "core/workspace.hpp"
#include "cpu/rows/passes.hpp"
#include "cpu/tile/transfer.hpp"

TW_TARGET_BEGIN

// What all groups of a call have in common.
struct RowJob {
  // Chunks fit the L1 cache. Their sums are added in float64, so errors do not grow with a row.
  static constexpr int64_t kLongestChunk = 4096;

  RowJob(int64_t row_length, bool across);

  // Softmax computes them twice for rows that would take too much memory.
  bool can_keep_exponentials() const { return is_across ? chunks == 1 : length <= 1 << 18; }

  int64_t length;
  int64_t chunks;
  int64_t chunk_length;  // The last may differ.
  bool is_across;
  int64_t group_rows;  // At most.
  RowVector weight{};
  RowVector bias{};
  Stores stores = Stores::cached;
};

// One worker's scratch memory.
struct RowBuffers {
  RowBuffers(const RowJob& job, Carver& carver);

  FloatRows tile;  // A chunk of x. Along, it keeps x's dtype.
  std::byte* spare;
  float* partials;
  float* exponentials;
  float* chunk_totals;
};

class RowGroup {
 public:
  // With more than one worker, they share the chunks, and their buffers follow one another.
  RowGroup(const RowJob& job, const Matrix& x, const Matrix& out, int64_t rows, Context& context,
           std::span<const RowBuffers> workers);

  int64_t rows() const { return rows_; }
  int64_t length() const { return job_.length; }

  // Sets `totals`, padded to a whole vector.
  void reduce(RowPasses::Reduction RowPasses::* pass, bool keeps_exponentials = false);
  void write(RowPasses::Writer RowPasses::* pass);

  alignas(kCacheLine) RowTerms<PerRow> terms;
  PerRow totals[2];

 private:
  template <class Body>
  void for_each_chunk(const Body& body);
  RowBlock load_chunk(int64_t chunk, const RowBuffers& buffers, bool keeps_exponentials);
  void store_chunk(int64_t chunk, const RowBlock& block, const RowBuffers& buffers) const;

  const RowJob& job_;
  const RowPasses& passes_;
  Matrix x_;
  Matrix out_;
  int64_t rows_;
  Context& context_;
  std::span<const RowBuffers> workers_;
  bool is_loaded_ = false;  // Whether the tile holds the rows, which are one chunk long.
};

TW_TARGET_END
