#include "cpu/rows/group.hpp"

#include "cpu/tile/rows.hpp"

TW_TARGET_BEGIN
namespace {

// The columns that move between a tensor and a transposed tile at once.
constexpr int64_t kSlabColumns = 32;

Matrix as_matrix(FloatRows tile) {
  return {{reinterpret_cast<std::byte*>(tile.data), tile.stride * 4, 4}, DType::f32};
}

// Writes along the destination's memory.
void transfer_slabs(const Matrix& from, const Matrix& to, Extent extent, Stores stores,
                    std::byte* spare) {
  for (int64_t first = 0; first < extent.columns; first += kSlabColumns) {
    const int64_t some = std::min(kSlabColumns, extent.columns - first);
    const Matrix source = from.from(0, first);
    const Matrix target = to.from(0, first);
    if (to.lies_by_rows()) {
      transfer_tile(source, from.dtype, target, to.dtype, {extent.rows, some}, stores, spare);
    } else {
      transfer_tile(source.transposed(), from.dtype, target.transposed(), to.dtype,
                    {some, extent.rows}, stores, spare);
    }
  }
}

// Streaming a part of a cache line is slower than not streaming.
bool fills_lines(const Matrix& out, Extent extent) {
  const int64_t size = size_of(out.dtype);
  if (is_dense(out, extent, size)) return extent.columns <= kSlabColumns;
  const auto address = reinterpret_cast<std::intptr_t>(out.data);
  return out.row_stride == size &&
         (address | out.column_stride | extent.rows * size) % kCacheLine == 0;
}

}  // namespace

RowJob::RowJob(int64_t row_length, bool across)
    : length(row_length),
      chunks(ceil_div(length, kLongestChunk)),
      chunk_length(round_up(ceil_div(length, chunks), kPartialSums)),
      is_across(across),
      group_rows(across ? std::clamp<int64_t>(round_down(4096 / length, 32), 64, kMostBlockRows)
                        : std::max<int64_t>(2048 / length, 1)) {
  // A remainder too short for a pass joins the chunk before it.
  chunks = std::max<int64_t>(ceil_div(length - kShortestAlong + 1, chunk_length), 1);
}

RowBuffers::RowBuffers(const RowJob& job, Carver& carver) {
  const int64_t longest = std::min(job.length, job.chunk_length + kShortestAlong);
  const int64_t rows = job.is_across ? round_up(job.group_rows, kLanes) : job.group_rows;
  tile = {carver.take<float>(rows * longest), job.is_across ? rows : longest};
  spare = carver.take<std::byte>(job.is_across ? spare_bytes({rows, kSlabColumns})
                                               : 4 * rows * longest);
  partials = carver.take<float>(job.is_across ? 2 * kPartialSums * rows : 0);
  const int64_t kept = job.can_keep_exponentials() ? job.length : longest;
  exponentials = carver.take<float>(job.is_across ? 0 : rows * kept);
  chunk_totals = carver.take<float>(job.chunks * 2 * rows);
}

RowGroup::RowGroup(const RowJob& job, const Matrix& x, const Matrix& out, int64_t rows,
                   Context& context, std::span<const RowBuffers> workers)
    : job_(job),
      passes_(job.is_across ? passes_across() : passes_along(x.dtype)),
      x_(x),
      out_(out),
      rows_(rows),
      context_(context),
      workers_(workers) {}

template <class Body>
void RowGroup::for_each_chunk(const Body& body) {
  const auto run = [&](Range chunks, int worker) {
    for (int64_t chunk = chunks.begin; chunk < chunks.end; ++chunk) body(chunk, workers_[worker]);
  };
  if (workers_.size() == 1) return run({0, job_.chunks}, 0);
  run_ranges(context_, static_cast<int>(workers_.size()), job_.chunks, 1, 1,
             [&](Range chunks, int worker) {
               run(chunks, worker);
               finish_streaming();
             });
}

RowBlock RowGroup::load_chunk(int64_t chunk, const RowBuffers& buffers, bool keeps_exponentials) {
  const int64_t first = chunk * job_.chunk_length;
  const Extent extent{rows_, chunk + 1 == job_.chunks ? job_.length - first : job_.chunk_length};
  const Matrix x = x_.from(0, first);
  const int64_t size = size_of(x.dtype);
  RowBlock block{x,
                 out_.from(0, first),
                 extent,
                 {},
                 job_.weight.from(first),
                 job_.bias.from(first),
                 job_.can_keep_exponentials() ? rows_ * x.row_stride : extent.columns * size,
                 buffers.partials};
  const Matrix tile = as_matrix(buffers.tile);
  if (job_.is_across) {
    block.x = block.out = tile.transposed();
    if (keeps_exponentials) block.exponentials = buffers.tile;
    if (is_loaded_) return block;
    if (x.row_stride == size) {
      load_rows(x.transposed(), {extent.columns, rows_}, buffers.tile);
    } else {
      for (int64_t column = 0; column < extent.columns; ++column) {
        store(buffers.tile[column] + round_down(rows_ - 1, kLanes), F32{});
      }
      transfer_slabs(x, tile.transposed(), extent, Stores::cached, buffers.spare);
    }
  } else {
    if (!x.has_dense_rows()) {
      block.x = dense_plane(tile.data, extent, size);
      if (!is_loaded_) move_tile(x, block.x, extent, size, Stores::cached);
    }
    // Ragged ends go through the cache, which only a long row makes up for.
    const bool is_even = can_stream(job_.stores, block.out.data) && out_.row_stride % 16 == 0 &&
                         extent.columns % kLanes == 0;
    block.streams = job_.stores == Stores::streaming && out_.has_dense_rows() &&
                    (is_even || extent.columns >= 2048);
    if (!out_.has_dense_rows() || (job_.stores == Stores::streaming && !block.streams)) {
      block.out = dense_plane(buffers.spare, extent, size);
    }
    if (keeps_exponentials && out_.dtype == DType::f32 && out_.has_dense_rows() &&
        job_.stores == Stores::cached && out_.data != x_.data) {
      block.exponentials = {reinterpret_cast<float*>(block.out.data), out_.row_stride / 4};
    } else if (keeps_exponentials) {
      block.exponentials = job_.can_keep_exponentials()
                               ? FloatRows{workers_[0].exponentials + first, job_.length}
                               : FloatRows{buffers.exponentials, extent.columns};
    }
  }
  if (job_.chunks == 1) is_loaded_ = true;
  return block;
}

void RowGroup::store_chunk(int64_t chunk, const RowBlock& block, const RowBuffers& buffers) const {
  const Matrix out = out_.from(0, chunk * job_.chunk_length);
  if (job_.is_across) {
    const Stores stores = fills_lines(out, block.extent) ? job_.stores : Stores::cached;
    transfer_slabs({block.out, DType::f32}, out, block.extent, stores, buffers.spare);
  } else if (block.out.data != out.data) {
    move_tile(block.out, out, block.extent, size_of(out.dtype), job_.stores);
  }
}

void RowGroup::reduce(RowPasses::Reduction RowPasses::* pass, bool keeps_exponentials) {
  for (PerRow& each : totals) store(each + round_down(rows_ - 1, kLanes), F32{});
  keeps_exponentials = keeps_exponentials && job_.can_keep_exponentials();
  if (job_.chunks == 1) {
    const RowBlock block = load_chunk(0, workers_[0], keeps_exponentials);
    return (passes_.*pass)(block, terms, {totals[0], kMostBlockRows});
  }
  const FloatRows parts{workers_[0].chunk_totals, job_.is_across ? round_up(rows_, kLanes) : rows_};
  for_each_chunk([&](int64_t chunk, const RowBuffers& buffers) {
    (passes_.*pass)(load_chunk(chunk, buffers, keeps_exponentials), terms, parts.from(2 * chunk));
  });
  for (int i = 0; i < (pass == &RowPasses::moments ? 2 : 1); ++i) {
    for (int64_t row = 0; row < rows_; ++row) {
      double total = parts[i][row];
      for (int64_t chunk = 1; chunk < job_.chunks; ++chunk) {
        const double part = parts[2 * chunk + i][row];
        total = pass == &RowPasses::maximum ? std::max(total, part) : total + part;
      }
      totals[i][row] = static_cast<float>(total);
    }
  }
}

void RowGroup::write(RowPasses::Writer RowPasses::* pass) {
  const bool reads_exponentials = pass == &RowPasses::softmax;
  for_each_chunk([&](int64_t chunk, const RowBuffers& buffers) {
    const RowBlock block = load_chunk(chunk, buffers, reads_exponentials);
    if (reads_exponentials && !job_.can_keep_exponentials()) {
      PerRow unused;
      passes_.exponentials(block, terms, {unused, 0});
    }
    (passes_.*pass)(block, terms);
    store_chunk(chunk, block, buffers);
  });
}

TW_TARGET_END
