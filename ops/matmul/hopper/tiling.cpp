#include "tiling.h"

#include <algorithm>

namespace opsmith::hopper {
namespace {

using device::ClusterShape;
using device::Math;

constexpr int64_t kLargestSize = int64_t{1} << 30;  // coordinates are 32 bits, and splitting doubles K

Math math_of(const Gemm& gemm) {
  const bool b_is_e5m2 = gemm.b.dtype == DType::float8_e5m2;
  switch (gemm.a.dtype) {
    case DType::bfloat16:
      return Math::bf16;
    case DType::float16:
      return Math::f16;
    case DType::float32:
      return gemm.precision == Precision::highest ? Math::split : Math::tf32;
    case DType::int8:
      return Math::int8;
    case DType::float8_e4m3fn:
      return b_is_e5m2 ? Math::e4m3_e5m2 : Math::e4m3_e4m3;
    case DType::float8_e5m2:
      return b_is_e5m2 ? Math::e5m2_e5m2 : Math::e5m2_e4m3;
    default:
      throw Unsupported("tensor cores don't multiply ", gemm.a.dtype);
  }
}

bool is_vector(const Matrix& x) { return x.row_stride == 0 || x.column_stride == 0; }

bool is_readable_in_epilogue(const Matrix& x) {
  if (!x || is_vector(x)) return true;
  return x.column_stride == 1 && x.columns % 2 == 0 && has_aligned_rows(x, 2 * size_of(x.dtype));
}

bool fits_epilogue(const Gemm& gemm) {
  if (gemm.out.dtype == DType::int32) return gemm.unit_alpha && !gemm.addend && !gemm.residual;
  if (size_of(gemm.a.dtype) == 1) return (!gemm.addend || is_vector(gemm.addend)) && !gemm.residual;
  return is_readable_in_epilogue(gemm.addend) && is_readable_in_epilogue(gemm.residual);
}

}  // namespace

Product::Product(const Problem& problem, bool swap)
    : gemm(swap ? Gemm(problem).transposed() : Gemm(problem)),
      math(math_of(gemm)),
      epilogue_fits(fits_epilogue(gemm)) {
  require(problem.gpu().hopper, "it needs a Hopper GPU, and this is ", problem.gpu().name,
          problem.gpu().capability == 90 ? " with OPSMITH_HIDE_HOPPER set" : "");
  require(gemm.k > 0, "K is 0");
  require(gemm.batch.size() <= 2, "the batch dimensions ", gemm.batch, " don't merge into two");
  require(std::max({gemm.m, gemm.n, gemm.k, gemm.batches()}) < kLargestSize, "M, N, K and the batch are ",
          gemm.m, ", ", gemm.n, ", ", gemm.k, " and ", gemm.batches(), ", but must each be under 2^30");

  // WGMMA transposes only 16-bit operands.
  const bool any_major = is_half(gemm.a.dtype);
  const bool split = math == Math::split;
  const Packing::Rule b_rule{any_major && !gemm.up ? Packing::Need::either : Packing::Need::columns,
                             kMaxAlignment, split};
  a = Packing(gemm.a, gemm.batch,
              {any_major ? Packing::Need::either : Packing::Need::rows, kMaxAlignment, split});
  b = Packing(gemm.b, gemm.batch, b_rule);
  up = Packing(gemm.up, gemm.batch, b_rule);
}

device::SourceLoad Product::source_load() const {
  const auto fits = [&](const Matrix& x) {
    return x && is_half(x.dtype) && !is_vector(x) && has_aligned_rows(x);
  };
  if (!epilogue_fits || !is_half(gemm.out.dtype) || gemm.n % 8 != 0) return device::SourceLoad::none;
  return fits(gemm.residual) ? device::SourceLoad::residual
         : fits(gemm.addend) ? device::SourceLoad::addend
                             : device::SourceLoad::none;
}

Tiling Tiling::from(const Config& config) {
  const int64_t pair = config["pair"];
  const int64_t splits = config["splits"];
  const int64_t stages = config["stages"];
  require(
      pair >= 0 && pair <= 2 && splits >= 1 && splits <= 1024 && stages >= 2 && stages <= device::kMaxStages,
      "configuration ", config.text(), " is out of range");
  return {.tile_m = static_cast<int>(config["tile_m"]),
          .tile_n = static_cast<int>(config["tile_n"]),
          .pingpong = config["pingpong"] != 0,
          .cluster_shape = static_cast<ClusterShape>(pair),
          .splits = static_cast<int>(splits),
          .stages = static_cast<int>(stages),
          .swap = config["swap"] != 0,
          .raster_group =
              config.has("band") ? static_cast<int>(std::clamp<int64_t>(config["band"], 0, 1024)) : 0};
}

Config Tiling::config() const {
  Config config{{"tile_m", tile_m},     {"tile_n", tile_n},
                {"pingpong", pingpong}, {"pair", static_cast<int>(cluster_shape)},
                {"splits", splits},     {"stages", stages},
                {"swap", swap}};
  if (raster_group > 0) config.add("band", raster_group);
  return config;
}

Schedule::Schedule(const Product& product, const Tiling& tiling, const Gpu& gpu) {
  const Gemm& gemm = product.gemm;
  const int rows = tiling.tile_m * tiling.cluster_m();
  const int columns = tiling.tile_n * tiling.cluster_n();
  const int64_t tiles_m = ceil_div(gemm.m, rows);
  const int64_t tiles_n = ceil_div(gemm.n, gemm.up ? columns / 2 : columns);
  tile_count = tiles_m * tiles_n * tiling.splits * gemm.batches();

  const int cluster = tiling.cluster_m() * tiling.cluster_n();
  const int in_flight = gpu.multiprocessors / cluster;
  const auto square_side = static_cast<int64_t>(std::lround(std::sqrt(1.0 * in_flight * columns / rows)));
  const int64_t raster_groups = std::max<int64_t>(
      1, std::lround(static_cast<double>(tiles_m) / static_cast<double>(std::max<int64_t>(square_side, 1))));
  const int64_t raster_group =
      tiling.raster_group > 0 ? tiling.raster_group : std::max<int64_t>(ceil_div(tiles_m, raster_groups), 1);
  scheduler = {tiling.cluster_shape, tiles_m, tiles_n, raster_group, tiling.splits, gemm.batches()};

  // CTAs that would idle through the last wave aren't launched, which leaves more power for the others.
  waves = std::max<int64_t>(ceil_div(tile_count, in_flight), 1);
  blocks = static_cast<int>(ceil_div(tile_count, waves)) * cluster;
  const int stages_together = product.math == Math::split ? 2 : 1;
  k_tiles = static_cast<int>(round_up(ceil_div(product.k_tiles(), tiling.splits), stages_together));
  allows_halves = product.math == Math::split && product.k_tiles() % (4 * tiling.splits) == 0;
  stage_bytes = (tiling.tile_m + tiling.tile_n) * device::kSwizzleBytes;

  second_pass = tiling.splits > 1 || !product.epilogue_fits;
  const int element = second_pass ? 4 : size_of(gemm.out.dtype);
  const int slices = tiling.tile_m / (tiling.pingpong ? 64 : 128);
  subtiles = std::max(
      slices * tiling.tile_n / device::subtile_columns(tiling.tile_n, element) / (gemm.up ? 2 : 1), 1);
}

int Schedule::stages_within(int bytes, int buffers) const {
  const int64_t useful = std::clamp<int64_t>(k_tiles * waves, 2, device::kMaxStages);
  return static_cast<int>(std::min<int64_t>((bytes - shared_bytes(0, buffers)) / stage_bytes, useful));
}

int Schedule::buffers_within(int bytes, int stages) const {
  return std::min((bytes - shared_bytes(stages, 0)) / (device::kConsumerWarps * device::kBufferBytes),
                  wanted_buffers());
}

int Schedule::shared_bytes(int stages, int buffers) const {
  return device::kHeaderBytes + stages * stage_bytes +
         buffers * device::kConsumerWarps * device::kBufferBytes;
}

const char* mismatch(const Product& product, const device::HopperKernel& kernel) {
  if (product.promotes() && kernel.columns > device::kWidestPromoted)
    return "it is too wide to promote its sums";
  if (product.b.by_rows() && kernel.columns % 64 != 0) return "a row-major b is loaded 64 columns at a time";
  if (product.gemm.up && kernel.columns % 128 != 0)
    return "each half of a gated tile is stored 64 columns at a time";
  return nullptr;
}

}  // namespace opsmith::hopper
