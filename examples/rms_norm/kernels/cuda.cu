// One block for each row: sum the squares, then read the row again, from cache, and scale it.
#include <opsmith/element.h>
#include <opsmith/kernel.h>

using namespace opsmith;

namespace {

/// What one instruction loads or stores.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Pack {
  T values[kCount];
};

__device__ float warp_sum(float value) {
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

/// Every thread gets the total, summed in the same order on every run.
__device__ float block_sum(float value) {
  __shared__ float of_warp[32];
  const unsigned lane = threadIdx.x % 32;
  value = warp_sum(value);
  if (lane == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_sum(lane < blockDim.x / 32 ? of_warp[lane] : 0);
}

template <class T, int kCount>
__global__ void normalize(const void* x, const void* weight, void* out, int64_t width, float eps) {
  using P = Pack<T, kCount>;
  const int64_t packs = width / kCount;
  const P* row = static_cast<const P*>(x) + blockIdx.x * packs;

  float squares = 0;
  for (int64_t i = threadIdx.x; i < packs; i += blockDim.x) {
    const P pack = row[i];
    for (const float value : pack.values) squares += value * value;
  }
  const float scale = rsqrtf(block_sum(squares) / width + eps);

  for (int64_t i = threadIdx.x; i < packs; i += blockDim.x) {
    P pack = row[i];
    const P weights = static_cast<const P*>(weight)[i];
    for (int j = 0; j < kCount; ++j)
      pack.values[j] = T(float(pack.values[j]) * scale * float(weights.values[j]));
    static_cast<P*>(out)[blockIdx.x * packs + i] = pack;
  }
}

template <class T>
auto normalize_for(bool packed) {
  return packed ? normalize<T, 16 / sizeof(T)> : normalize<T, 1>;
}

class OnGpu : public Plan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    for (const char* name : {"x", "weight", "out"})
      require(problem[name].contiguous(), name, " isn't contiguous");
    require(rows_of(problem["x"]) <= INT32_MAX, "x has ", rows_of(problem["x"]),
            " rows, too many for one grid");
    for (int threads : {256, 64, 128, 512, 1024}) offers.add({{"threads", threads}});
  }

  // The Problem holds each tensor's real alignment, so the choice made here is safe for every call.
  OnGpu(const Problem& problem, Planner& planner) : threads_(planner.config()["threads"]) {
    const DType dtype = problem["x"].dtype;
    bool packed = problem["weight"].bytes() % 16 == 0;
    for (const char* name : {"x", "weight", "out"}) packed = packed && problem[name].alignment >= 16;
    normalize_ = dtype == DType::float32   ? normalize_for<float>(packed)
                 : dtype == DType::float16 ? normalize_for<__half>(packed)
                                           : normalize_for<__nv_bfloat16>(packed);
    planner.note(packed ? "moves 16 bytes at a time" : "moves single elements, since rows aren't aligned");
  }

  void run(const Context& context, const Call& call) const override {
    const TensorView& x = call["x"];
    normalize_<<<rows_of(x), threads_, 0, context.stream>>>(x.data, call["weight"].data, call["out"].data,
                                                            x.shape[-1], call.real("eps"));
  }

 private:
  static int64_t rows_of(const Layout& x) { return x.shape.drop_last(1).product(); }

  int threads_;
  void (*normalize_)(const void*, const void*, void*, int64_t, float);
};

const KernelOf<OnGpu> kernel({.name = "cuda", .operators = "rms_norm"});

}  // namespace
