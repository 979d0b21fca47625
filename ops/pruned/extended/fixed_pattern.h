// A kernel with one weight's pattern compiled into it. It reads no indices, and loads each column of x once
// per row block. A thread keeps one row's accumulators for a row block in registers.
//
// variants.py defines FINGERPRINT and ROW_BLOCKS, and appends the body of `sum_row_block`. As a .cpp file it
// runs on the host.
#include <opsmith/gemm.h>
#include <opsmith/sparse/format.h>

#include <opsmith/device/each.cuh>

#ifdef __CUDACC__
#include <opsmith/cuda/row_store.cuh>
#endif

namespace {

using namespace opsmith;
using sparse::Pattern;

/// Rows of x are interleaved in runs of this many, so that a warp reads a column at once.
constexpr int kRun = 32;

/// The weight's rows in a row block.
constexpr int kFeatures = 128;

OPSMITH_HOST_DEVICE inline void sum_row_block(int row_block, const float* x, const float* w,
                                              float (&s)[kFeatures]);

// The macros that the body is written in. COLUMN loads an element of x and VALUES four values, by byte
// offset, and TERM accumulates one product. On a GPU they expand to PTX, which compiles far faster than C++.
#ifdef __CUDA_ARCH__
#define SUMS_4(i) "+f"(s[i]), "+f"(s[i + 1]), "+f"(s[i + 2]), "+f"(s[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_64(i) SUMS_16(i), SUMS_16(i + 16), SUMS_16(i + 32), SUMS_16(i + 48)
#define ROW_BLOCK(words) \
  asm volatile("{.reg .f32 v, w<4>;" words "}" : SUMS_64(0), SUMS_64(64) : "l"(x), "l"(w) : "memory");
#define COLUMN(offset) "ld.global.f32 v, [%128+" #offset "];"
#define VALUES(offset) "ld.global.v4.f32 {w0, w1, w2, w3}, [%129+" #offset "];"
#define TERM(feature, value) "fma.rn.f32 %" #feature ", w" #value ", v, %" #feature ";"
#elif defined(__CUDACC__)
#define ROW_BLOCK(words)
#else
#define ROW_BLOCK(words) \
  float v = 0;           \
  const float* four = w; \
  words
#define COLUMN(offset) v = x[offset / 4];
#define VALUES(offset) four = w + offset / 4;
#define TERM(feature, value) s[feature] += four[value] * v;
#endif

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
  const float* ordered;
  int64_t rows;  ///< padded, so that a block's threads all have one row block
  int64_t elements;
#ifdef __CUDACC__
  device::RowStore<4> store;
#endif

  template <class>
  OPSMITH_HOST_DEVICE void compute(int64_t i) const {
    const auto row_block = static_cast<int>(i / rows);
    const int64_t row = i % rows;
    if (row >= call.m) return;
    float sums[kFeatures] = {};
    sum_row_block(row_block, runs + row / kRun * kRun * call.k + row % kRun, ordered, sums);
#ifdef __CUDA_ARCH__
#pragma unroll
    for (int i = 0; i < kFeatures; i += 4)
      store(call, {}, row, row_block * kFeatures + i, {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
#else
    for (int i = 0; i < kFeatures && row_block * kFeatures + i < call.n; ++i)
      call.finish({}, row, row_block * kFeatures + i, sums[i]);
#endif
  }
};

/// The values in the order in which the code uses them: by row block, then by column.
struct Order : Prepared::Format {
  explicit Order(const Pattern& pattern) {
    sparse::Entries entries(pattern);
    for (int64_t top = 0; top < entries.rows(); top += kFeatures) {
      const auto first = entries.positions.begin();
      std::stable_sort(first + entries.indptr[top],
                       first + entries.indptr[std::min(top + kFeatures, entries.rows())],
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
    Multiply job{bound, context.scratch<float>(runs_), context.scratch<float>(ordered_), rows,
                 rows * ROW_BLOCKS};
#ifdef __CUDACC__
    job.store = device::row_store_for<4>(gemm_);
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
    return pattern.format(context, "fixed order", {{"units", kFeatures}}, [&] { return new Order(pattern); });
  }

  Gemm gemm_;
  Scratch runs_;
  Scratch ordered_;
};

const KernelOf<FixedPattern> kernel({.name = KERNEL_NAME,
                                     .operators = "sparse_linear",
                                     .device = FixedPattern::kDevice});

}  // namespace
