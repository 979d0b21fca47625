// The kernels of every expression: one generates all of its code, and one uses other operators where they
// fit.
#include <algorithm>

#include "../compiled.h"
#include "opsmith/h100.h"
#include "step.h"

namespace opsmith::sparse::expression {
namespace {

Route route_for(const Sizes& sizes, const Stage& stage, const Settings& settings) {
  for (const Route& route : {product_route(sizes, stage, settings), relations_route(sizes, stage)}) {
    if (route) return route;
  }
  return spgemm_route(sizes, stage);
}

/// Each candidate changes one setting of the schedule that runs untuned.
void offer_variants(const Settings& settings, Offers& offers, double seconds) {
  const std::pair<const char*, std::vector<int>> choices[] = {
      {"unroll", {2, 8}},         {"lanes", {4, 8, 16, 32}}, {"splits", {1, 2, 4, 16}},
      {"piece", {64, 256, 1024}}, {"threads", {128, 1024}},  {"together", {1, 4, 64}},
      {"prefetch", {0}}};
  for (const auto& [name, values] : choices) {
    for (const int value : values) {
      if (!settings.schedule.has(name)) offers.add({{name, value}}, seconds);
    }
  }
  if (!settings.formats.empty()) return;
  offers.add({{"sorted", 0}}, seconds);
  for (const int partitions : {1, 4}) offers.add({{"partitions", partitions}, {"widest", 64}}, seconds);
}

template <bool kUsesOperators>
class Staged : public Plan {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    const auto& [elaborated, settings, recipe, stages] = Compiled::of(problem);
    const double seconds = static_cast<double>(stages.list.size()) * h100::kLaunchSeconds +
                           problem.bytes() / h100::kBytesPerSecond +
                           2 * problem.flops() / h100::kGatheredBytesPerSecond;
    if (kUsesOperators) {
      require(!settings.kernels.empty() || !settings.forces_code(), "a format or a schedule is forced");
      const Sizes sizes(stages, problem);
      const auto fits = [&](const Stage& stage) { return route_for(sizes, stage, settings) != nullptr; };
      require(std::ranges::any_of(stages.list, fits),
              "no part of it is a plain spmm, sddmm, matmul, grouped_matmul or sparse product");
      const auto is_spmm = [&](const Stage& stage) {
        return stage.value->op == Op::sum && !stage.value->args[0]->is_always() &&
               product_route(sizes, stage, settings);
      };
      require(settings.kernels.empty() || std::ranges::any_of(stages.list, is_spmm),
              "a kernel of spmm is forced, but no part of it is a plain spmm");
      return offers.add({}, 0.9 * seconds);
    }
    require(settings.kernels.empty(), "a kernel of spmm is forced");
    offers.add({}, seconds);
    if (offers.exhaustive() && problem.device().is_cuda()) offer_variants(settings, offers, 1.05 * seconds);
  }

  Staged(const Problem& problem, Planner& planner) : sizes_(Compiled::of(problem).stages, problem) {
    const Stages& stages = sizes_.stages;
    for (size_t array = stages.result + 1; array < stages.arrays.size(); ++array)
      temporaries_.push_back(planner.reserve(sizes_.layouts[array].bytes()));
    for (const Stage& stage : stages.list) {
      if (sizes_.layouts[stage.target].numel() == 0) continue;
      const Route route = kUsesOperators ? route_for(sizes_, stage, Compiled::of(problem).settings) : nullptr;
      steps_.push_back(route ? route(problem, planner) : generated_step(problem, planner, sizes_, stage));
    }
  }

  void prepare(const Context& context, const Call& call) const override {
    for (const auto& step : steps_) step->prepare(context, call);
  }

  void run(const Context& context, const Call& call) const override {
    const Stages& stages = sizes_.stages;
    std::vector<TensorView> arrays;
    arrays.reserve(stages.arrays.size());
    for (int array = 0; array <= stages.result; ++array)
      arrays.push_back(call[stages.arrays[array].name.c_str()]);
    for (const Scratch& part : temporaries_)
      arrays.emplace_back(sizes_.layouts[arrays.size()], context.scratch(part));
    for (const auto& step : steps_) step->run(context, call, arrays);
  }

 private:
  Sizes sizes_;
  std::vector<Scratch> temporaries_;
  std::vector<std::unique_ptr<Step>> steps_;
};

}  // namespace

void add_kernels(const char* op, Library& library) {
  for (const DeviceKind device : {DeviceKind::cuda, DeviceKind::cpu}) {
    const bool is_cpu = device == DeviceKind::cpu;
    new KernelOf<Staged<false>>({.name = is_cpu ? "cpu.generated" : "cuda.generated",
                                 .operators = op,
                                 .device = device,
                                 .baseline = true},
                                __FILE__, library);
    new KernelOf<Staged<true>>(
        {.name = is_cpu ? "cpu.operators" : "cuda.operators", .operators = op, .device = device}, __FILE__,
        library);
  }
}

}  // namespace opsmith::sparse::expression
