#include <gtest/gtest.h>

#include <thread>

#include "opsmith/opsmith.h"

namespace opsmith {
namespace {

/// Kept apart from the program's library, which other tests register.
Library library;

/// powers(x) -> (x @ x, x @ x @ x), made of two child plans.
const Operator powers{"powers",
                      {input("x"), precision(), output("square"), output("cube")},
                      [](const Problem& problem) -> Result { return {{problem["x"], problem["x"]}}; },
                      {},
                      library};

struct Powers : Plan {
  Powers(const Problem& problem, Planner& planner)
      : square(
            planner.child("matmul", {{"a", problem["x"]}, {"b", problem["x"]}, {"out", problem["square"]}})),
        cube(planner.child("matmul",
                           {{"a", problem["square"]}, {"b", problem["x"]}, {"out", problem["cube"]}})) {}

  void run(const Context& context, const Call& call) const override {
    square.run(context, {{"a", call["x"]}, {"b", call["x"]}, {"out", call["square"]}});
    cube.run(context, {{"a", call["square"]}, {"b", call["x"]}, {"out", call["cube"]}});
  }

  Child square, cube;
};

struct Racy : Plan {
  Racy(const Problem& /*problem*/, Planner& planner) { planner.nondeterministic(); }
  void run(const Context& /*context*/, const Call& /*call*/) const override {}
};

const KernelOf<Powers> composite({.name = "composite", .operators = "powers", .device = DeviceKind::cpu},
                                 __FILE__, library);

// Three kernels with no estimate, defined in an order that isn't the one they should be tried in.
const Operator ranked{
    "ranked", {input("x")}, [](const Problem& problem) -> Result { return {{problem["x"]}}; }, {}, library};
struct Idle : Plan {
  void run(const Context& /*context*/, const Call& /*call*/) const override {}
};
const KernelOf<Racy> b({.name = "b", .operators = "ranked", .device = DeviceKind::cpu}, __FILE__, library);
const KernelOf<Idle> a({.name = "a", .operators = "ranked", .device = DeviceKind::cpu, .rank = 1}, __FILE__,
                       library);
const KernelOf<Idle> c({.name = "c", .operators = "ranked", .device = DeviceKind::cpu}, __FILE__, library);

const Operator risky{
    "risky", {input("x")}, [](const Problem& problem) -> Result { return {{problem["x"]}}; }, {}, library};
struct QuickIfFinite : Idle {
  static void offer(const Problem& /*problem*/, Offers& offers) {
    offers.add({{"way", 1}, {"finite", 1}}, 1e-6);
    offers.add({{"way", 2}}, 2e-6);
  }
};
const KernelOf<QuickIfFinite> d({.name = "d", .operators = "risky", .device = DeviceKind::cpu}, __FILE__,
                                library);

/// A prepared argument, and an operator that reads a format of it.
struct Pattern : Prepared {
  explicit Pattern(uint64_t id) : id(id) {}
  uint64_t fingerprint() const override { return id; }
  Device device() const override { return Device::cpu(); }

  uint64_t id;
  mutable int formats_built = 0;
};

const Operator read_pattern{
    "read_pattern",
    {prepared("pattern")},
    [](const Problem& problem) -> Result { return {{Layout(DType::int64, problem.device(), {})}}; },
    {},
    library};

struct ReadPattern : Plan {
  struct Doubled : Prepared::Format {
    explicit Doubled(const Pattern& pattern) : value(2 * static_cast<int64_t>(pattern.id)) {
      ++pattern.formats_built;
    }
    int64_t value;
  };
  static const Doubled& format(const Context& context, const Call& call) {
    const auto& pattern = call.prepared<Pattern>("pattern");
    return pattern.format(context, "doubled", {}, [&] { return new Doubled(pattern); });
  }

  void prepare(const Context& context, const Call& call) const override { format(context, call); }
  void run(const Context& context, const Call& call) const override {
    *call["out"].as<int64_t>() = format(context, call).value;
  }
};
const KernelOf<ReadPattern> reader({.name = "cpu", .operators = "read_pattern", .device = DeviceKind::cpu},
                                   __FILE__, library);

class Dispatch : public testing::Test {
 protected:
  static void SetUpTestSuite() { Registry::global().add(library, {.source = "dispatch_test"}); }

  static Tensor ones(const Dims& shape, Device device = Device::cpu()) {
    Tensor tensor = Tensor::empty({DType::float32, device, shape});
    fill(tensor, Distribution::constant(1), 0, own_stream(device));
    return tensor;
  }

  const Context cpu = own_context(Device::cpu());
  Dispatcher& dispatcher = Dispatcher::global();
};

TEST_F(Dispatch, CompositePlansRunAndInherit) {
  const Tensor x = ones({3, 3});
  const std::vector<Tensor> outputs = run(cpu, "powers", {{"x", x}});
  EXPECT_EQ(outputs.at(0).as<float>()[8], 3);
  EXPECT_EQ(outputs.at(1).as<float>()[8], 9);

  const ScopedModes scope({.deterministic = true});
  const auto decision = dispatcher.decide(cpu, Call(powers, {{"x", x}, {"precision", "tf32"}}));
  ASSERT_EQ(decision->children.size(), 2);
  EXPECT_EQ(decision->children[0]->problem.precision(), Precision::tf32);
  EXPECT_TRUE(decision->children[0]->problem.deterministic());
  EXPECT_EQ(decision->workspace_bytes,
            decision->children[0]->workspace_bytes + decision->children[1]->workspace_bytes);
}

TEST_F(Dispatch, TiesBreakByRankThenNameAndModesStayOnTheirThread) {
  const Tensor x = ones({1});
  const auto chosen = [&] { return dispatcher.decide(cpu, Call(ranked, {{"x", x}}))->candidate.selector(); };
  const ScopedModes scope({.deterministic = true});
  EXPECT_EQ(chosen(), "c");
  EXPECT_THROW(dispatcher.decide(cpu, Call(ranked, {{"x", x}}), "b"), Unsupported);
  std::thread([&] { EXPECT_EQ(chosen(), "b"); }).join();
}

TEST_F(Dispatch, AConfigurationForFiniteDataRunsOnlyWhenAskedFor) {
  const Tensor x = ones({1});
  const auto chosen = [&](const char* selector) {
    return dispatcher.decide(cpu, Call(risky, {{"x", x}}), selector)->candidate.selector();
  };
  EXPECT_EQ(chosen(""), "d:way=2");
  EXPECT_THROW(chosen("d:way=1"), Unsupported);
  EXPECT_EQ(chosen("d:finite=1"), "d:way=1,finite=1");
}

TEST_F(Dispatch, APreparedArgumentOwnsItsFormatsAndKeysByFingerprint) {
  const Pattern first(21);
  const Pattern twin(21);
  const Pattern other(4);
  for (const Pattern* pattern : {&first, &first, &twin, &other}) {
    EXPECT_EQ(*run(cpu, "read_pattern", {{"pattern", *pattern}})[0].as<int64_t>(), 2 * pattern->id);
    EXPECT_EQ(pattern->formats_built, 1);
  }
  const auto problem = [](const Pattern& pattern) {
    return Problem(Call(read_pattern, {{"pattern", pattern}}));
  };
  EXPECT_EQ(problem(first), problem(twin));
  EXPECT_NE(problem(first), problem(other));
}

TEST_F(Dispatch, EveryFieldOfAProblemCounts) {
  const Layout x(DType::float32, Device::cpu(), {4, 4});
  Layout offset = x;
  offset.alignment = 4;
  const auto addmm = [&](const Layout& a, double beta, const char* precision, bool deterministic) {
    return Problem(Call(Registry::global().find("addmm"),
                        {{"c", x}, {"a", a}, {"b", x}, {"beta", beta}, {"precision", precision}}),
                   deterministic);
  };
  const Problem base = addmm(x, 0.5, "highest", false);
  EXPECT_EQ(base, addmm(x, 0.25, "highest", false));  // a scalar's value is read at each run
  for (const Problem& changed :
       {addmm(offset, 0.5, "highest", false),
        addmm({x.dtype, x.device, x.shape, {1, 4}}, 0.5, "highest", false), addmm(x, 0, "highest", false),
        addmm(x, 0.5, "tf32", false), addmm(x, 0.5, "highest", true)}) {
    EXPECT_NE(base, changed);
    EXPECT_NE(base.hash(), changed.hash());
    EXPECT_NE(Text(base), Text(changed));
  }
}

TEST_F(Dispatch, ABadLibraryChangesNothing) {
  static Library clashing;
  static const Operator fine("fine", {input("x")}, nullptr, {}, clashing);
  static const KernelOf<Idle> twin({.name = "cpu", .operators = "matmul"}, __FILE__, clashing);
  EXPECT_THROW(Registry::global().add(clashing, {.source = "clashing"}), InvalidArgument);
  EXPECT_THROW(Registry::global().find("fine"), InvalidArgument);
}

TEST_F(Dispatch, ThreadsShareTheCacheWhileItEvicts) {
  const Device device = gpu_count() > 0 ? Device::cuda() : Device::cpu();
  std::vector<std::jthread> threads;
  for (int t = 0; t < 4; ++t) {
    threads.emplace_back([&, t] {
      for (int64_t k = 1 + t * 500; k <= 700 + t * 500; ++k) {
        const Tensor x = ones({k}, device);
        ASSERT_EQ(*run(own_context(device), "matmul", {{"a", x}, {"b", x}})[0].to(Device::cpu()).as<float>(),
                  k);
      }
    });
  }
  threads.clear();
  EXPECT_EQ(dispatcher.cached_plans(), Dispatcher::kCacheCapacity);
}

}  // namespace
}  // namespace opsmith
