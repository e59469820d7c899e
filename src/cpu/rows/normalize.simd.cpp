// The norms and softmax, each as a few passes over a group of rows. The steps between the passes
// have a lane for each row.

#include <vector>

#include "cpu/rows/group.hpp"
#include "cpu/rows/kernels.hpp"
#include "cpu/rows/walk.hpp"
#include "cpu/simd/math.hpp"
#include "cpu/tile/rows.hpp"

TW_TARGET_BEGIN
namespace {

using Kind = NormalizeProblem::Kind;

void take_softmax(RowGroup& group, bool is_logarithm) {
  group.reduce(&RowPasses::maximum);
  for (int64_t row = 0; row < group.rows(); row += kLanes) {
    store(group.terms.shift + row, -load(group.totals[0] + row));
  }
  group.reduce(&RowPasses::exponentials, !is_logarithm);
  for (int64_t row = 0; row < group.rows(); row += kLanes) {
    const F32 sum = load(group.totals[0] + row);
    is_logarithm ? store(group.terms.centre + row, log(sum))
                 : store(group.terms.factor + row, 1 / sum);
  }
  group.write(is_logarithm ? &RowPasses::log_softmax : &RowPasses::softmax);
}

// Scales the rows whose squares overflowed, or underflowed with no eps to hide it, by a power of
// two that suits all such rows. Returns whether there were any.
bool rescale(RowGroup& group, float eps) {
  const float too_small = eps < 0x1p-52F ? 0x1p-52F : 0;
  bool has_changed = false;
  for (int64_t row = 0; row < group.rows(); row += kLanes) {
    const F32 squares = load(group.totals[0] + row);
    const F32 upwards = squares < too_small ? splat(0x1p88F) : splat(1);
    const F32 scale = squares == kInfinity ? splat(0x1p-84F) : upwards;
    store(group.terms.scale + row, scale);
    has_changed |= any((scale != 1) & (lane_numbers() < static_cast<float>(group.rows() - row)));
  }
  return has_changed;
}

// mean(d²) − mean(d)² cancels where the mean outweighs the deviations. This shifts such rows by
// their mean, and returns whether there were any. No other row changes, so none depends on its
// group.
bool recentre(RowGroup& group) {
  const auto length = static_cast<float>(group.length());
  bool has_changed = false;
  for (int64_t row = 0; row < group.rows(); row += kLanes) {
    const F32 sum = load(group.totals[1] + row);
    const F32 mean = sum / length;
    const F32 shift = load(group.terms.shift + row);
    const auto moves = (mean * sum > 0.5F * load(group.totals[0] + row)) & (shift - mean != shift);
    store(group.terms.shift + row, moves ? shift - mean : shift);
    has_changed |= any(moves);
  }
  return has_changed;
}

// Ordinary rows are read twice: once for their sums, and once from the cache for the result.
void take_norm(RowGroup& group, bool is_centred, float eps) {
  for (int64_t row = 0; row < group.rows(); row += kLanes) {
    store(group.terms.scale + row, splat(1));
    store(group.terms.shift + row, F32{});
  }
  const auto sums = is_centred ? &RowPasses::moments : &RowPasses::squares;
  group.reduce(sums);
  if (rescale(group, eps)) group.reduce(sums);
  // The second shift is the float nearest to the mean, and no value can be nearer than that.
  for (int round = 0; is_centred && round < 2 && recentre(group); ++round) group.reduce(sums);

  const auto length = static_cast<float>(group.length());
  // Scaled down to nothing, eps would no longer keep a constant row from 0/0.
  const F32 least_eps = splat(std::min(eps, std::numeric_limits<float>::denorm_min()));
  for (int64_t row = 0; row < group.rows(); row += kLanes) {
    const F32 scale = load(group.terms.scale + row);
    const F32 mean = is_centred ? load(group.totals[1] + row) / length : F32{};
    const F32 variance = max(F32{}, load(group.totals[0] + row) / length - mean * mean);
    store(group.terms.centre + row, mean);
    store(group.terms.factor + row, 1 / sqrt(variance + max(least_eps, eps * scale * scale)));
  }
  group.write(is_centred ? &RowPasses::layer_norm : &RowPasses::rms_norm);
}

bool is_dense_float32(const TensorView& vector) {
  return vector.dtype == DType::f32 && vector.strides[0] == 1;
}

float* take_room_for(const std::optional<TensorView>& vector, Carver& carver) {
  if (!vector) return carver.take<float>(kLanes);
  return carver.take<float>(is_dense_float32(*vector) ? 0 : round_up(vector->sizes[0], kLanes));
}

RowVector as_floats(const std::optional<TensorView>& vector, float otherwise, float* room) {
  if (!vector) {
    store(room, splat(otherwise));
    return {room, 0};
  }
  if (is_dense_float32(*vector)) return {reinterpret_cast<const float*>(data_of(*vector)), -1};
  const Matrix row{{data_of(*vector), 0, vector->strides[0] * size_of(vector->dtype)},
                   vector->dtype};
  load_rows(row, {1, vector->sizes[0]}, {room, 0});
  return {room, -1};
}

}  // namespace

void normalize_rows(const NormalizeProblem& problem, bool is_across, Context& context) {
  const bool is_norm = problem.kind == Kind::rms_norm || problem.kind == Kind::layer_norm;
  const int64_t elements = element_count(problem.x.sizes);
  RowJob job(row_length(problem.x), is_across);
  const int64_t rows = elements / job.length;
  const double nanoseconds = (is_norm ? 0.12 : 0.3) * (is_across ? 2 : 1);
  const int workers = workers_for(context, nanoseconds * static_cast<double>(elements));
  job.group_rows = std::min(job.group_rows, round_up(ceil_div(rows, workers), is_across ? 16 : 1));
  const bool is_large = exceeds_cache(2 * elements * size_of(problem.x.dtype));
  if (is_large && !problem.in_place) job.stores = Stores::streaming;

  std::vector<RowBuffers> buffers;
  float* weight = nullptr;
  float* bias = nullptr;
  const auto carve = [&](Carver carver) {
    weight = take_room_for(problem.weight, carver);
    bias = take_room_for(problem.bias, carver);
    buffers.clear();
    for (int worker = 0; worker < workers; ++worker) buffers.emplace_back(job, carver);
    return carver.used();
  };
  const Scratch scratch(context, carve(Carver()));
  carve(Carver(scratch.data()));
  job.weight = as_floats(problem.weight, 1, weight);
  job.bias = as_floats(problem.bias, -0.0F, bias);

  const RowWalk<2> walk({&problem.x, &problem.out}, job.group_rows);
  const auto run = [&](Range tiles, std::span<const RowBuffers> team) {
    walk.walk(tiles, [&](const std::array<Matrix, 2>& matrices, int64_t count) {
      RowGroup group(job, matrices[0], matrices[1], count, context, team);
      is_norm ? take_norm(group, problem.kind == Kind::layer_norm, problem.eps)
              : take_softmax(group, problem.kind == Kind::log_softmax);
    });
    finish_streaming();
  };
  // A few long rows would leave workers idle, so there they share each pass.
  const int64_t tiles = walk.tile_count();
  if (tiles < 2 * workers && tiles % workers != 0 && job.chunks >= 8) {
    return run({0, tiles}, buffers);
  }
  run_ranges(context, workers, tiles, 1, is_large ? 8 : 1,
             [&](Range some, int worker) { run(some, {&buffers[worker], 1}); });
}

TW_TARGET_END
