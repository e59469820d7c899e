// Products bound by arithmetic.
//
// Columns of b lie in the lanes, and elements of a are broadcast. A block of a is converted in
// whichever direction it lies, and stays in the L2 cache while panels of b pass through L1. Nothing
// is packed ahead, so weights are never held twice.

#include "core/workspace.hpp"
#include "cpu/matmul/kernels.hpp"
#include "cpu/threads/parallel.hpp"
#include "cpu/tile/multiply.hpp"

TW_TARGET_BEGIN
namespace {

// A panel of b takes at most 24 KiB. The depth decides the rounding, so it follows k alone.
constexpr int64_t kDepth = kTileWidth <= 24 ? 256 : 128;
// Converting a panel then costs about 3% of the time spent on it, and converting a about 1%.
constexpr int64_t kMaxRows = 256;
constexpr int64_t kMaxColumns = 528;
static_assert(kMaxColumns % kTileWidth == 0 && kMaxColumns <= kMaxFinishedColumns);

void load_part(const Matrix& matrix, Range rows, Range columns, FloatRows tile) {
  load_rows(matrix.from(rows.begin, columns.begin), {rows.size(), columns.size()}, tile);
}

struct Buffers {
  Buffers(int64_t rows, int64_t columns, std::byte* scratch)
      : panel_sums(round_up(rows, 16) * kTileWidth) {
    Carver carver(scratch);
    a = carver.take<float>(
        std::max(round_up(rows, 16) * padded_stride(kDepth), kDepth * padded_stride(rows)));
    panel = carver.take<float>(kDepth * kTileWidth);
    staged = carver.take<float>(kTileWidth * padded_stride(std::max(kDepth, kMaxRows)));
    sums = carver.take<float>(ceil_div(columns, kTileWidth) * panel_sums);
    bytes = carver.used();
  }

  int64_t panel_sums, bytes;
  float* a;
  float* panel;   // [depth][kTileWidth]
  float* staged;  // [kTileWidth][...], on the way through a transpose.
  float* sums;    // [panel][row][kTileWidth]
};

// Computes one block of the result.
class Block {
 public:
  Block(const Product& product, Range rows, Range columns, std::byte* scratch)
      : product_(product),
        rows_(rows),
        columns_(columns),
        panels_(ceil_div(columns.size(), kTileWidth)),
        buffers_(rows.size(), columns.size(), scratch) {}

  void run(int64_t k) {
    std::fill_n(buffers_.sums, panels_ * buffers_.panel_sums, 0.0F);
    const int64_t step = round_up(ceil_div(k, std::max<int64_t>(ceil_div(k, kDepth), 1)), 16);
    for (int64_t first = 0; first < k; first += step) {
      const Range depth{first, std::min(first + step, k)};
      load_a(depth);
      for (int64_t panel = 0; panel < panels_; ++panel) {
        const Range columns = piece(columns_, kTileWidth, panel);
        load_panel(depth, columns);
        float* sums = buffers_.sums + panel * buffers_.panel_sums;
        visit_tile_width(columns.size(),
                         [&]<int Vectors>() { add_products<Vectors>(depth.size(), sums); });
      }
    }
    finish();
  }

 private:
  void load_a(Range depth) {
    if (product_.a.lies_by_rows()) {
      a_row_stride_ = padded_stride(depth.size());
      a_step_stride_ = 1;
      load_part(product_.a, rows_, depth, {buffers_.a, a_row_stride_});
      clear_rows(buffers_.a, a_row_stride_, {rows_.size(), round_up(rows_.size(), kMaxTileHeight)});
    } else {
      a_row_stride_ = 1;
      a_step_stride_ = padded_stride(rows_.size());
      // Vectors may be shorter than a tile is high.
      if (kLanes < kMaxTileHeight) clear_rows(buffers_.a, a_step_stride_, {0, depth.size()});
      load_part(product_.a.transposed(), depth, rows_, {buffers_.a, a_step_stride_});
    }
  }

  void load_panel(Range depth, Range columns) const {
    const Matrix& b = product_.b;
    if (b.lies_by_rows()) return load_part(b, depth, columns, {buffers_.panel, kTileWidth});
    const int64_t stride = padded_stride(depth.size());
    load_part(b.transposed(), columns, depth, {buffers_.staged, stride});
    clear_rows(buffers_.staged, stride, {columns.size(), round_up(columns.size(), kLanes)});
    transpose_tile(buffers_.staged, stride, columns.size(), depth.size(), buffers_.panel,
                   kTileWidth);
  }

  template <int Vectors>
  [[gnu::noinline]] void add_products(int64_t depth, float* sums) const {
    const float* a = buffers_.a;
    const float* panel = buffers_.panel;
    const int64_t rows = rows_.size();
    const int64_t row_stride = a_row_stride_;
    const int64_t step_stride = a_step_stride_;
    Accumulators<Vectors> tile;
    for (int64_t first = 0; first < rows; first += tile.kHeight) {
      float* totals = sums + first * kTileWidth;
      prefetch_bytes(totals, 0, tile.kHeight * kTileWidth * sizeof(float));
      tile.template multiply<Fp32Product>(a + first * row_stride, row_stride, step_stride, panel,
                                          depth);
      tile.add_to(totals);
    }
  }

  // Writes along the result's own memory.
  void finish() const {
    if (product_.out.lies_by_rows()) {
      for (int64_t row = 0; row < rows_.size(); ++row) {
        float gathered[kMaxColumns];
        for (int64_t panel = 0; panel < panels_; ++panel) {
          std::memcpy(gathered + panel * kTileWidth,
                      buffers_.sums + panel * buffers_.panel_sums + row * kTileWidth,
                      kTileWidth * sizeof(float));
        }
        product_.finish_row(rows_.begin + row, columns_, gathered);
      }
      return;
    }
    const Product turned = product_.with_result_transposed();
    const int64_t stride = padded_stride(rows_.size());
    for (int64_t panel = 0; panel < panels_; ++panel) {
      const Range columns = piece(columns_, kTileWidth, panel);
      transpose_tile(buffers_.sums + panel * buffers_.panel_sums, kTileWidth, rows_.size(),
                     columns.size(), buffers_.staged, stride);
      for (int64_t lane = 0; lane < columns.size(); ++lane) {
        turned.finish_row(columns.begin + lane, rows_, buffers_.staged + lane * stride);
      }
    }
  }

  const Product& product_;
  Range rows_, columns_;
  int64_t panels_;
  Buffers buffers_;
  int64_t a_row_stride_ = 0;
  int64_t a_step_stride_ = 0;
};

// The time for one step of the depth, counted in multiply-adds of vectors.
double cost_of(const MatmulProblem& problem) {
  constexpr double kConversion = 2;
  constexpr double kTransposition = 6;
  const bool is_transposed = !Product(problem, 0).b.lies_by_rows();
  const auto vectors = static_cast<double>(ceil_div(problem.n, kLanes));
  const auto rows = static_cast<double>(round_up(problem.m, tile_height(kTileVectors)));
  const double panels = vectors * static_cast<double>(ceil_div(problem.m, kMaxRows));
  const double blocks = rows / kLanes * static_cast<double>(ceil_div(problem.n, kMaxColumns));
  return rows * vectors + kConversion * (panels + blocks) +
         (is_transposed ? kTransposition * panels : 0);
}

void multiply(const MatmulProblem& problem, Context& context) {
  const int64_t entries = element_count(problem.batch);
  const double nanoseconds =
      0.25 * cost_of(problem) * static_cast<double>(entries) * static_cast<double>(problem.k + 8);
  const int workers = workers_for(context, nanoseconds);

  // The cuts change no bit. They are made even, and as many as a multiple of the threads.
  int64_t row_blocks = ceil_div(problem.m, kMaxRows);
  int64_t column_blocks = ceil_div(problem.n, kMaxColumns);
  const int64_t share = ceil_div(workers, entries);
  while (row_blocks * column_blocks % share != 0 && row_blocks * column_blocks < 8 * share) {
    ++(2 * problem.m / row_blocks > problem.n / column_blocks ? row_blocks : column_blocks);
  }
  const int64_t row_step = round_up(ceil_div(problem.m, row_blocks), kMaxTileHeight);
  const int64_t column_step = round_up(ceil_div(problem.n, column_blocks), kLanes);
  row_blocks = ceil_div(problem.m, row_step);
  column_blocks = ceil_div(problem.n, column_step);

  const int64_t bytes = Buffers(row_step, column_step, nullptr).bytes;
  const Scratch scratch(context, workers * bytes);
  run_tasks(context, workers, entries * row_blocks * column_blocks, [&](int64_t task, int worker) {
    const Product product(problem, task / (row_blocks * column_blocks));
    Block(product, piece({0, problem.m}, row_step, task % row_blocks),
          piece({0, problem.n}, column_step, task / row_blocks % column_blocks),
          scratch.data() + worker * bytes)
        .run(problem.k);
  });
}

}  // namespace

void multiply_in_tiles(const MatmulProblem& problem, Context& context) {
  const MatmulProblem turned = problem.transposed();
  multiply(cost_of(turned) < cost_of(problem) ? turned : problem, context);
}

TW_TARGET_END
