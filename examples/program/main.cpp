// Opsmith without Python: a fused linear layer, on a GPU if there is one. To build it:
//
//   cmake -S examples/program -B program -DCMAKE_PREFIX_PATH="$(opsmith doctor --prefix)"
//   cmake --build program
#include <opsmith/opsmith.h>

#include <algorithm>
#include <cstdio>

using namespace opsmith;

constexpr int kRows = 48, kDepth = 96, kColumns = 80;

/// How many elements of `y` differ from relu(x @ weight.T). All three are on the host.
int count_wrong(const Tensor& x, const Tensor& weight, const Tensor& y) {
  int wrong = 0;
  for (int row = 0; row < kRows; ++row) {
    for (int column = 0; column < kColumns; ++column) {
      float sum = 0;
      for (int i = 0; i < kDepth; ++i)
        sum += x.as<float>()[row * kDepth + i] * weight.as<float>()[column * kDepth + i];
      wrong += y.as<float>()[row * kColumns + column] != std::max(sum, 0.0f);
    }
  }
  return wrong;
}

int main() try {
  const Device device = gpu_count() > 0 ? Device::cuda() : Device::cpu();
  const Context context = own_context(device);

  // Small integers make the answer exact.
  const Tensor x = Tensor::empty({DType::float32, device, {kRows, kDepth}});
  const Tensor weight = Tensor::empty({DType::float32, device, {kColumns, kDepth}});
  fill(x, Distribution::small_integers(), /*seed=*/1, context.stream);
  fill(weight, Distribution::small_integers(), /*seed=*/2, context.stream);

  const ArgumentList arguments = {{"x", x}, {"weight", weight}, {"activation", "relu"}};
  const Tensor y = run(context, "linear", arguments)[0];

  const auto decision =
      Dispatcher::global().decide(context, Call(Registry::global().find("linear"), arguments));
  std::printf("%s\nran %s: %s\n", Text(decision->problem).c_str(), decision->candidate.selector().c_str(),
              decision->why.c_str());

  const int wrong = count_wrong(x.to(Device::cpu()), weight.to(Device::cpu()), y.to(Device::cpu()));
  std::printf("%d of %d elements are wrong\n", wrong, kRows * kColumns);
  return wrong > 0;
} catch (const Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
