#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "opsmith/opsmith.h"

namespace opsmith {
namespace {

std::string defect_of(std::initializer_list<Parameter> parameters) {
  Library unregistered;
  const Operator op("op", parameters, nullptr, {}, unregistered);
  return op.defect() ? op.defect() : "";
}

std::vector<int32_t> drawn(IndexRange::Kind kind, const Dims& shape, int64_t limit) {
  const Tensor tensor = Tensor::empty({DType::int32, Device::cpu(), shape});
  fill_indices(tensor, kind, limit, 1, nullptr);
  return {tensor.as<int32_t>(), tensor.as<int32_t>() + tensor.numel()};
}

TEST(Declaration, AnOperatorThatMutatesGetsNoImplicitOutput) {
  Library unregistered;
  EXPECT_EQ(Operator("op", {input("x")}, nullptr, {}, unregistered).index_of("out"), 1);
  EXPECT_EQ(Operator("op", {input("x").mutated()}, nullptr, {}, unregistered).index_of("out"), -1);
}

TEST(Declaration, EachMistakeIsNamed) {
  const auto says = [](const std::string& defect, const char* words) {
    return defect.find(words) != defect.npos;
  };
  EXPECT_EQ(defect_of({input("x"), integer("n"), input("i").indices_into("n"), input("j").lengths_of("x")}),
            "");
  EXPECT_PRED2(says, defect_of({input("x").as(Role::a), input("y").as(Role::a)}), "same role");
  EXPECT_PRED2(says, defect_of({input("x"), input("x")}), "same name");
  EXPECT_PRED2(says, defect_of({integer("n").batched()}), "only an input");
  EXPECT_PRED2(says, defect_of({input("x").no_gradient()}), "only an output");
  EXPECT_PRED2(says, defect_of({input("x").mutated().in_place()}), "both mutated and in_place");
  EXPECT_PRED2(says, defect_of({input("i").indices_into("nothing")}), "index range");
  EXPECT_PRED2(says, defect_of({input("x"), output("sums").saved_for_backward()}), "only saved outputs");
}

TEST(Declaration, DrawnIndicesKeepToTheirRange) {
  using enum IndexRange::Kind;
  const auto distinct = [](const std::vector<int32_t>& values) {
    return std::set(values.begin(), values.end());
  };
  EXPECT_EQ(distinct(drawn(indices, {200}, 3)), (std::set{0, 1, 2}));
  EXPECT_EQ(distinct(drawn(lengths, {200}, 3)), (std::set{0, 1, 2, 3}));
  EXPECT_EQ(distinct(drawn(unique_indices, {2, 2}, 4)), (std::set{0, 1, 2, 3}));
  EXPECT_THROW(drawn(unique_indices, {5}, 4), InvalidArgument);
  const std::vector<int32_t> ends = drawn(offsets, {9}, 100);
  EXPECT_TRUE(std::ranges::is_sorted(ends) && ends.front() == 0 && ends.back() == 100);
  EXPECT_EQ(drawn(offsets, {1}, 100), std::vector{100});
}

}  // namespace
}  // namespace opsmith
