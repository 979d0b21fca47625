#include <gtest/gtest.h>

#include <thread>

#include "core/trial_formats.h"
#include "opsmith/opsmith.h"
#include "opsmith/sparse/matrix.h"

namespace opsmith::sparse {
namespace {

template <class T>
Tensor view(std::vector<T>& items, DType dtype, const Dims& shape) {
  return {{{dtype, Device::cpu(), shape}, items.data()}, nullptr};
}

class Sparse : public testing::Test {
 protected:
  std::vector<float> times(const Matrix& a, std::vector<float> x) {
    const Tensor dense = view(x, DType::float32, {std::ssize(x), 1});
    const Tensor y = run(context, "spmm", {{"A", *a.pattern}, {"A_values", a.values}, {"x", dense}})[0];
    return {y.as<float>(), y.as<float>() + y.numel()};
  }

  const Context context = own_context(Device::cpu());
  std::vector<int64_t> indptr{0, 3, 3};
  std::vector<int32_t> indices{2, 0, 2};
  std::vector<float> values{1, 2, 3};
  const Matrix matrix{
      Pattern::from_csr(context, view(indptr, DType::int64, {3}), view(indices, DType::int32, {3}), 2, 3),
      view(values, DType::float32, {3})};
};

TEST_F(Sparse, MultipliesWithoutPython) {
  EXPECT_EQ(times(matrix, {1, 10, 100}), (std::vector<float>{402, 0}));
  EXPECT_EQ(times(matrix.transposed(context), {1, 10}), (std::vector<float>{2, 0, 4}));
}

TEST_F(Sparse, ARaceFreesOnlyTheFormatsThatNoOneElseUsed) {
  struct Counted : Prepared::Format {};
  int built = 0;
  const auto use = [&](const char* name) {
    matrix.pattern->format(context, name, {}, [&] { return ++built, new Counted; });
  };
  use("before");
  {
    TrialFormats race;
    for (const char* name : {"before", "loser", "shared"}) use(name);
    std::thread(use, "shared").join();
  }
  EXPECT_EQ(built, 3);
  for (const char* name : {"before", "shared"}) use(name);
  EXPECT_EQ(built, 3);
  use("loser");
  EXPECT_EQ(built, 4);
}

TEST_F(Sparse, AFormatThatOutlivesARaceKeepsThoseItWasMadeFrom) {
  struct Counted : Prepared::Format {};
  int parts_built = 0;
  const auto use_part = [&] {
    matrix.pattern->format(context, "part", {}, [&] { return ++parts_built, new Counted; });
  };
  const auto use_whole = [&] {
    matrix.pattern->format(context, "whole", {}, [&] { return use_part(), new Counted; });
  };
  {
    TrialFormats race;
    use_whole();
    std::thread(use_whole).join();
  }
  use_part();
  EXPECT_EQ(parts_built, 1);
}

}  // namespace
}  // namespace opsmith::sparse
