// A user's GEMM and convolution. Like most first kernels, each takes one dtype and has no epilogue.
#include <opsmith/kernel.h>

using namespace opsmith;

namespace {

float& at(const TensorView& tensor, const Dims& index) {
  int64_t offset = 0;
  for (int i = 0; i < index.size(); ++i) offset += index[i] * tensor.strides[i];
  return tensor.as<float>()[offset];
}

struct Product : Plan {
  static void offer(const Problem& problem, Offers& offers) {
    require(problem["a"].dtype == DType::float32, "it takes only float32");
    require(problem["a"].rank() == 2 && problem["b"].rank() == 2, "it takes only matrices");
    offers.add();
  }

  void run(const Context& /*context*/, const Call& call) const override {
    const TensorView& out = call["out"];
    for (int64_t i = 0; i < out.numel(); ++i) {
      const int64_t row = i / out.shape[1];
      const int64_t column = i % out.shape[1];
      float sum = 0;
      for (int64_t k = 0; k < call["a"].shape[1]; ++k)
        sum += at(call["a"], {row, k}) * at(call["b"], {k, column});
      at(out, {row, column}) = sum;
    }
  }
};

struct Convolution : Plan {
  static void offer(const Problem& problem, Offers& offers) {
    const Layout& x = problem["x"];
    const Layout& weight = problem["weight"];
    require(x.dtype == DType::float32 && x.rank() == 4, "it takes only float32 images");
    require(!problem.has("bias") && !problem.has("activation") && !problem.has("residual"),
            "it has no epilogue");
    require(problem.choice("padding") < 0 && problem.integers("padding")[0] == 0 &&
                problem.integers("padding")[-1] == 0,
            "it doesn't pad");
    require(problem.integers("stride").product() * problem.integers("dilation").product() == 1 &&
                weight.shape[1] == x.shape[1],
            "it takes no stride, dilation or groups");
    offers.add();
  }

  void run(const Context& /*context*/, const Call& call) const override {
    const TensorView& out = call["out"];
    const Dims& filter = call["weight"].shape;
    for (int64_t i = 0; i < out.numel(); ++i) {
      const Dims p = unravel(i, out.shape);
      float sum = 0;
      for (int64_t j = 0; j < filter[1] * filter[2] * filter[3]; ++j) {
        const Dims tap = unravel(j, filter);
        sum += at(call["x"], {p[0], tap[1], p[2] + tap[2], p[3] + tap[3]}) *
               at(call["weight"], {p[1], tap[1], tap[2], tap[3]});
      }
      at(out, p) = sum;
    }
  }

  static Dims unravel(int64_t index, Dims shape) {
    for (int i = shape.size() - 1; i >= 0; --i) {
      const int64_t size = shape[i];
      shape[i] = index % size;
      index /= size;
    }
    return shape;
  }
};

const KernelOf<Product> product({.name = "mine.gemm", .operators = "matmul", .device = DeviceKind::cpu});
const KernelOf<Convolution> convolution({.name = "mine.conv",
                                         .operators = "conv",
                                         .device = DeviceKind::cpu});

}  // namespace
