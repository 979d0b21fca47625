// Small CPU operators that use the declarations which the harness must serve, with right and wrong kernels.
#include <opsmith/kernel.h>

#include <cmath>
#include <set>

using namespace opsmith;

namespace {

enum class Fault : uint8_t { none, nudges_a_row, writes_a_gap, does_nothing, drops_high_bits, saves_wrongly };

float& at(const TensorView& x, int64_t row, int64_t column) {
  return x.as<float>()[row * x.strides[0] + column * x.strides[1]];
}

template <class P>
KernelOf<P> kernel(const char* name, const char* op, int rank = 1) {
  return KernelOf<P>({.name = name,
                      .operators = op,
                      .device = DeviceKind::cpu,
                      .rank = rank,
                      .baseline = rank == 0,
                      .saves = true});
}

const Operator add_rows("add_rows",
                        {input("cache").mutated(), input("rows").unique_indices_into("cache"),
                         input("values")},
                        [](const Problem&) { return Result{}; });

template <Fault kFault>
struct AddRows : Plan {
  void run(const Context&, const Call& call) const override {
    const TensorView& cache = call["cache"];
    std::set<int64_t> seen;
    for (int64_t i = 0; i < call["rows"].numel() && kFault != Fault::does_nothing; ++i) {
      const int64_t row = call["rows"].as<int64_t>()[i];
      expect<Error>(row >= 0 && row < cache.shape[0] && seen.insert(row).second, "row ", row, " is invalid");
      for (int64_t j = 0; j < cache.shape[1]; ++j) at(cache, row, j) += at(call["values"], i, j);
    }
    if (kFault == Fault::writes_a_gap && cache.strides[0] > cache.shape[1]) at(cache, 0, cache.shape[1]) = 77;
    for (int64_t row = 0; row < cache.shape[0] && kFault == Fault::nudges_a_row; ++row) {
      if (!seen.contains(row)) at(cache, row, 0) = std::nextafter(at(cache, row, 0), INFINITY);
    }
  }
};
const auto add = kernel<AddRows<Fault::none>>("cpu", "add_rows", 0);
const auto nudges = kernel<AddRows<Fault::nudges_a_row>>("wrong.nudges_a_row", "add_rows");
const auto gap = kernel<AddRows<Fault::writes_a_gap>>("wrong.writes_a_gap", "add_rows");
const auto idle = kernel<AddRows<Fault::does_nothing>>("wrong.does_nothing", "add_rows");

/// Sums bits 16 to 19 of the words in each segment.
const Operator sum_nibbles("sum_nibbles", {input("words").packed(4), input("offsets").offsets_into("words")},
                           [](const Problem& problem) {
                             return Result{
                                 {Layout(DType::int64, problem.device(), {problem["offsets"].numel() - 1})}};
                           });

template <Fault kFault>
struct SumNibbles : Plan {
  static void offer(const Problem& problem, Offers& offers) {
    require(problem["words"].contiguous() && problem["offsets"].contiguous(), "an input is strided");
    offers.add();
  }
  void run(const Context&, const Call& call) const override {
    const int32_t* offsets = call["offsets"].as<int32_t>();
    const int64_t segments = call["out"].numel();
    expect<Error>(offsets[0] == 0 && offsets[segments] == call["words"].numel(), "the offsets are invalid");
    for (int64_t i = 0; i < segments; ++i) {
      int64_t& sum = call["out"].as<int64_t>()[i] = 0;
      for (int32_t place = offsets[i]; place < offsets[i + 1]; ++place) {
        const int32_t word = call["words"].as<int32_t>()[place];
        sum += (kFault == Fault::drops_high_bits ? static_cast<int16_t>(word) : word) >> 16 & 15;
      }
    }
  }
};
const auto nibbles = kernel<SumNibbles<Fault::none>>("cpu", "sum_nibbles", 0);
const auto narrow = kernel<SumNibbles<Fault::drops_high_bits>>("wrong.drops_high_bits", "sum_nibbles");

/// Gives tanh(x) and |x|, which has no gradient, and saves the slope of tanh.
const Operator squash("squash",
                      {input("x"), output("out"), output("size").no_gradient(),
                       output("slope").saved_for_backward()},
                      [](const Problem& problem) {
                        const Layout out(DType::float32, problem.device(), problem["x"].shape);
                        return Result{{out, out, out}};
                      });

template <Fault kFault>
struct Squash : Plan {
  static void offer(const Problem& problem, Offers& offers) {
    require(problem["x"].contiguous(), "x is strided");
    offers.add();
  }
  void run(const Context&, const Call& call) const override {
    for (int64_t i = 0; i < call["x"].numel(); ++i) {
      const float x = call["x"].as<float>()[i];
      const float y = call["out"].as<float>()[i] = std::tanh(x);
      call["size"].as<float>()[i] = std::fabs(x);
      if (call.has("slope")) call["slope"].as<float>()[i] = 1 - (kFault == Fault::saves_wrongly ? y : y * y);
    }
  }
};
const auto squashes = kernel<Squash<Fault::none>>("cpu", "squash", 0);
const auto missaves = kernel<Squash<Fault::saves_wrongly>>("wrong.saves_wrongly", "squash");

}  // namespace
