#include <gtest/gtest.h>

#include <random>
#include <set>

#include "core/overlap.h"
#include "opsmith/opsmith.h"

namespace opsmith {
namespace {

TEST(Layout, IgnoresTheStrideOfASizeOneDimension) {
  const Layout odd(DType::float32, Device::cpu(), {1, 77}, {1, 1});
  EXPECT_TRUE(odd.contiguous());
  EXPECT_EQ(odd.strides, Dims({77, 1}));
}

TEST(Layout, RefusesWhatCannotBeAddressed) {
  EXPECT_THROW(Layout(DType::float32, Device::cpu(), {1LL << 40, 1LL << 40}), InvalidArgument);
  EXPECT_THROW(Layout(DType::float32, Device::cpu(), {2, -1}), InvalidArgument);
  EXPECT_THROW(Dims({1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1}), InvalidArgument);
}

TEST(Tensor, HasTheAlignmentAndStridesAskedFor) {
  Layout layout(DType::float16, Device::cpu(), {3, 5}, {-8, 1});
  layout.alignment = 2;
  const Tensor tensor = Tensor::empty(layout);
  EXPECT_EQ(tensor.alignment, 2);
  EXPECT_EQ(tensor.strides, Dims({-8, 1}));
}

TEST(Config, RoundTripsThroughItsText) {
  const Config config{{"tile", 128}, {"tile_n", -3}};
  EXPECT_EQ(Config::parse(config.text().c_str()), config);
  EXPECT_EQ(config["tile_n"], -3);
  EXPECT_TRUE(config.includes({{"tile", 128}}));
  EXPECT_FALSE(config.includes({{"tile", 12}}));
  EXPECT_THROW(config["stages"], Unsupported);
  EXPECT_THROW(Config::parse("tile=wide"), InvalidArgument);
}

std::set<const char*> bytes_of(const TensorView& view) {
  std::set<const char*> bytes;
  const int size = size_of(view.dtype);
  for (int64_t i = 0; i < view.shape[0]; ++i) {
    for (int64_t j = 0; j < view.shape[1]; ++j) {
      const char* element = view.as<char>() + (i * view.strides[0] + j * view.strides[1]) * size;
      for (int byte = 0; byte < size; ++byte) bytes.insert(element + byte);
    }
  }
  return bytes;
}

TEST(Overlap, AgreesWithCountingBytes) {
  alignas(16) static char buffer[2048];
  std::mt19937 random(1);
  const auto between = [&](int low, int high) {
    return std::uniform_int_distribution<int64_t>(low, high)(random);
  };
  const auto any_view = [&] {
    const DType dtype = between(0, 1) ? DType::float32 : DType::float16;
    const Layout layout(dtype, Device::cpu(), {between(1, 5), between(1, 5)},
                        {between(-12, 12), between(-4, 4)});
    return TensorView(layout, buffer + 1024 + between(-10, 10) * size_of(dtype));
  };
  for (int trial = 0; trial < 3000; ++trial) {
    const TensorView a = any_view();
    const TensorView b = any_view();
    std::set<const char*> both = bytes_of(a);
    const size_t separately = both.size() + bytes_of(b).size();
    EXPECT_TRUE(overlaps_itself(a) || static_cast<int64_t>(both.size()) == a.bytes());
    both.merge(bytes_of(b));
    ASSERT_EQ(overlap(a, b), both.size() < separately) << "trial " << trial;
  }
}

}  // namespace
}  // namespace opsmith
