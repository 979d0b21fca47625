// A kernel for one weight's pattern, which is written into its code: no index is read, and a column of x is
// loaded once for all of a band's entries in it. A thread keeps one row's sums for a band in its registers.
//
// variants.py defines FINGERPRINT, UNITS and BANDS, and puts each `sum_band` after this text.
// As a .cpp file it runs on the host.
#include <opsmith/gemm.h>
#include <opsmith/sparse/format.h>

#include <numeric>
#include <opsmith/device/each.cuh>
#include <utility>

#ifdef __CUDACC__
#include <opsmith/device/row_store.cuh>
#endif

namespace {

using namespace opsmith;
using sparse::Pattern;

/// Rows of x are interleaved in runs of this many, so that a warp reads a column at once.
constexpr int kRun = 32;

struct alignas(16) Four {
  float at[4];
};

template <int kBand>
OPSMITH_HOST_DEVICE void sum_band(const float* __restrict__ x, const Four* __restrict__ w, float (&s)[UNITS]);

struct Interleave {
  GemmCall call;
  float* runs;
  int64_t elements;

  template <class>
  OPSMITH_HOST_DEVICE void compute(int64_t i) const {
    const int64_t row = i / kRun / call.k * kRun + i % kRun;
    runs[i] = row < call.m ? call.a.load<float>({}, row, i / kRun % call.k) : 0;
  }
};

struct Reorder {
  MatrixView values;
  const int32_t* positions;
  float* ordered;
  int64_t elements;

  template <class>
  OPSMITH_HOST_DEVICE void compute(int64_t i) const {
    ordered[i] = values.load<float>({}, positions[i], 0);
  }
};

struct Multiply {
  GemmCall call;
  const float* runs;
  const Four* ordered;
  int64_t rows;  ///< padded, so that a block's threads all have one band
  int64_t elements;
#ifdef __CUDACC__
  device::RowStore<4> store;
#endif

  template <class>
  OPSMITH_HOST_DEVICE void compute(int64_t i) const {
    if (i % rows < call.m) pick(i / rows, i % rows, std::make_integer_sequence<int, BANDS>{});
  }

  template <int... kBands>
  OPSMITH_HOST_DEVICE void pick(int64_t band, int64_t row, std::integer_sequence<int, kBands...>) const {
    ((band == kBands ? finish_band<kBands>(row) : void()), ...);
  }

  /// Out of line, since compiling one huge function takes far longer than its parts.
  template <int kBand>
  __attribute__((noinline)) OPSMITH_HOST_DEVICE void finish_band(int64_t row) const {
    float sums[UNITS] = {};
    sum_band<kBand>(runs + row / kRun * kRun * call.k + row % kRun, ordered, sums);
#ifdef __CUDA_ARCH__
#pragma unroll
    for (int i = 0; i < UNITS; i += 4)
      store(call, {}, row, kBand * UNITS + i, {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
#else
    for (int i = 0; i < UNITS && kBand * UNITS + i < call.n; ++i)
      call.finish({}, row, kBand * UNITS + i, sums[i]);
#endif
  }
};

/// The values in the order in which the code uses them: by band, then by column.
struct Order : Prepared::Format {
  explicit Order(const Pattern& pattern) {
    sparse::Entries entries(pattern);
    for (int64_t top = 0; top < entries.rows(); top += UNITS) {
      const auto first = entries.positions.begin();
      std::stable_sort(first + entries.indptr[top],
                       first + entries.indptr[std::min(top + UNITS, entries.rows())],
                       [&](int32_t a, int32_t b) { return entries.indices[a] < entries.indices[b]; });
    }
    positions = upload(entries.positions, pattern.device());
  }

  Tensor positions;
};

class FixedPattern : public Plan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    const Gemm gemm(problem);
    require(problem.prepared("W").fingerprint() == FINGERPRINT, "it was generated for another pattern");
    require(gemm.a.dtype != DType::float64, "it sums in float32, and x is float64");
    require(gemm.batches() == 1, "the batch dimensions ", gemm.batch, " don't fold into rows");
    offers.add();
  }

  FixedPattern(const Problem& problem, Planner& planner)
      : gemm_(problem),
        runs_(planner.reserve(round_up(gemm_.m, kRun) * gemm_.k * 4)),
        ordered_(planner.reserve(round_up(problem["W_values"].numel(), 4) * 4)) {}

  void prepare(const Context& context, const Call& call) const override { order(context, call); }

  void run(const Context& context, const Call& call) const override {
    const GemmCall bound = gemm_.bind(call);
    const TensorView& values = call["W_values"];
    const int64_t rows = round_up(bound.m, 256);
    for_each(context, Interleave{bound, context.scratch<float>(runs_), runs_.bytes / 4});
    for_each(context, Reorder{{values.data, values.dtype, values.strides[0]},
                              order(context, call).positions.as<int32_t>(),
                              context.scratch<float>(ordered_),
                              values.numel()});
    Multiply job{bound, context.scratch<float>(runs_), context.scratch<Four>(ordered_), rows, rows * BANDS};
#ifdef __CUDACC__
    job.store = device::RowStore<4>(gemm_);
#endif
    for_each(context, job);
  }

#ifdef __CUDACC__
  static constexpr DeviceKind kDevice = DeviceKind::cuda;
#else
  static constexpr DeviceKind kDevice = DeviceKind::cpu;
#endif

 private:
  template <class Job>
  static void for_each([[maybe_unused]] const Context& context, const Job& job) {
#ifdef __CUDACC__
    device::launch(context, device::grid_for_each(job.elements), device::each_element<void, Job>, job);
#else
    device::for_each_element_on_host<void>(job);
#endif
  }

  static const Order& order(const Context& context, const Call& call) {
    const auto& pattern = call.prepared<Pattern>("W");
    return pattern.format(context, "fixed order", {{"units", UNITS}}, [&] { return new Order(pattern); });
  }

  Gemm gemm_;
  Scratch runs_;
  Scratch ordered_;
};

const KernelOf<FixedPattern> kernel({.name = KERNEL_NAME,
                                     .operators = "sparse_linear",
                                     .device = FixedPattern::kDevice});

}  // namespace
