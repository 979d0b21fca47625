#include <algorithm>
#include <random>
#include <unordered_set>
#include <vector>

#include "opsmith/element.h"
#include "opsmith/error.h"
#include "opsmith/random.h"
#include "opsmith/tensor.h"

namespace opsmith {
namespace {

using Kind = IndexRange::Kind;

/// Draws in row-major order. The C++ standard fixes this generator's output, so every machine agrees.
std::vector<int64_t> draw(const Dims& shape, Kind kind, int64_t limit, uint64_t seed) {
  const int64_t count = shape.product();
  const int64_t choices = kind == Kind::indices || kind == Kind::unique_indices ? limit : limit + 1;
  expect(choices >= (kind == Kind::unique_indices ? count : 1), "there aren't enough indices below ", limit,
         " for a tensor of shape ", shape);
  std::mt19937_64 bits(seed);
  std::unordered_set<int64_t> taken;
  std::vector<int64_t> values;
  while (std::ssize(values) < count) {
    const auto value = static_cast<int64_t>(bits() % choices);
    if (kind != Kind::unique_indices || taken.insert(value).second) values.push_back(value);
  }
  const int64_t length = shape.size() ? shape[-1] : 1;
  for (auto row = values.begin(); kind == Kind::offsets && row != values.end(); row += length) {
    row[0] = 0;
    row[length - 1] = limit;
    std::sort(row, row + length);
  }
  return values;
}

}  // namespace

void fill_indices(const TensorView& tensor, Kind kind, int64_t limit, uint64_t seed, Stream stream) {
  expect<WrongType>(is_integer(tensor.dtype), "indices have dtype ", tensor.dtype, ", but must be integers");
  if (tensor.numel() == 0) return;
  const std::vector<int64_t> values = draw(tensor.shape, kind, limit, seed);
  const Context context{.device = tensor.device, .stream = stream};
  const Tensor host = Tensor::empty({tensor.dtype, Device::cpu(), tensor.shape, tensor.strides});
  copy_span(tensor, host, stream);  // this preserves the gaps between the elements
  synchronize(context);
  visit(tensor.dtype, [&]<class T>(std::type_identity<T>) {
    if constexpr (std::is_integral_v<T>) {
      for (int64_t i = 0; i < std::ssize(values); ++i) {
        int64_t offset = 0;
        int64_t rest = i;
        for (int axis = tensor.rank() - 1; axis >= 0; rest /= tensor.shape[axis--])
          offset += rest % tensor.shape[axis] * tensor.strides[axis];
        host.as<T>()[offset] = static_cast<T>(std::min<int64_t>(values[i], std::numeric_limits<T>::max()));
      }
    }
  });
  copy_span(host, tensor, stream);
  synchronize(context);
}

}  // namespace opsmith
