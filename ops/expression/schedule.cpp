#include "schedule.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "opsmith/error.h"

namespace opsmith::sparse::expression {
namespace {

/// About the threads that a large GPU holds at once.
constexpr double kResidentThreads = 150e3;
constexpr int64_t kMostPartialBytes = 32 << 20;

int power_of_two_within(double wanted, int64_t least, int64_t most) {
  const double bounded = std::max(std::min(wanted, static_cast<double>(most)), static_cast<double>(least));
  return static_cast<int>(std::bit_floor(static_cast<uint64_t>(bounded)));
}

/// The first dense sum whose operands all have its index last, so that lanes along it read whole lines.
const Node* contiguous_sum(const Stages& stages, const Expr& value) {
  const Node* found = nullptr;
  for_each_node(value, [&](const Node& sum) {
    if (found || !stages.is_dense_sum(sum)) return;
    bool is_last = true;
    for_each_node(sum.args[1], [&](const Node& load) {
      if (load.op == Op::load && load.mentions(sum.indices[0]))
        is_last &= load.indices.back() == sum.indices[0];
    });
    if (is_last) found = &sum;
  });
  return found;
}

}  // namespace

Index first_dense_index(const Expr& condition, const Indices& unbound) {
  const Indices tied = intersection(condition->free, unbound);
  return tied.empty() ? unbound[0] : tied[0];
}

Schedule::Schedule(const Sizes& sizes, const Stage& stage, const Settings& settings, const Config& candidate,
                   bool on_gpu)
    : items(stage.indices), on_gpu(on_gpu) {
  find_main_loop(sizes, stage);
  const Config config =
      settings.for_space(entry ? sizes.stages.program.spaces[entry->target].name : "", candidate);
  require_valid(config);
  bind_lanes(sizes, stage, config);
  item_count = sizes.product(items) * tiles;
  require(item_count <= kLargestCount, "each row would have ", item_count, " items of work");

  // Adjacent teams cover one 128-byte line of a gathered row. If the result has further indices, such as
  // heads, all its items run together, since one line may hold a value for each.
  const int64_t line = 128 / (int64_t{lanes} * vector * size_of(sizes.dtype));
  together = config.get("together", entry && on_gpu && items.empty() ? line : item_count);
  together = std::max<int64_t>(entry ? std::min(together, item_count) : item_count, 1);
  threads = on_gpu ? static_cast<int>(config.get("threads", 256)) : 1;
  if (has_main_loop()) split_main_loop(sizes, config);
}

int Schedule::vector_for(int64_t extent) const {
  return extent == 0 ? 1 : static_cast<int>(std::min<int64_t>(extent & -extent, vector));
}

void Schedule::find_main_loop(const Sizes& sizes, const Stage& stage) {
  const Stages& stages = sizes.stages;
  if (const int space = stages.arrays[stage.target].space; space >= 0) {
    const auto past = items.begin() + stages.program.spaces[space].order();
    entry = make(Op::has, {}, {items.begin(), past}, space);
    items.erase(items.begin(), past);
    return;
  }
  const Expr found =
      find_outermost(stage.value, [](const Node& node) { return node.reduces() && node.op != Op::exists; });
  if (!found) return;
  const Exprs drivers = drivers_of(found->args[0], found->indices);
  if (drivers.size() == 1) {
    reduction = found, entry = drivers[0];
    while (contains(found->indices, entry->indices[mode])) ++mode;
    items = without(items, {entry->indices[mode]});
  } else if (const Index first = first_dense_index(found->args[0], found->indices);
             drivers.empty() && sizes.of(first) >= 512 && sizes.product(items) <= 1 << 18) {
    reduction = found, range = first;
  }
}

void Schedule::bind_lanes(const Sizes& sizes, const Stage& stage, const Config& config) {
  const Stages& stages = sizes.stages;
  vector = static_cast<int>(config.get("vector", 16 / size_of(sizes.dtype)));
  const Node* sum =
      stages.is_exact ? nullptr : contiguous_sum(stages, range >= 0 ? reduction->args[1] : stage.value);
  if (!items.empty() && !(sum && sum->mentions(items.back())) && (entry || items.size() > 1 || !sum)) {
    feature = items.back();
    items.pop_back();
  }
  const bool is_sparse = feature >= 0 && stages.program.is_sparse(feature);
  shares_sums = !stages.is_exact && !is_sparse;
  const int64_t extent = feature >= 0 ? sizes.of(feature) : sum ? sizes.of(sum->indices[0]) : 1;
  vector = is_sparse ? 1 : vector_for(extent);
  const int64_t vectors = std::max<int64_t>(extent / vector, 1);
  const int covering = power_of_two_within(2.0 * static_cast<double>(vectors) - 1, 1, 32);
  // A sum costs a shuffle for each doubling of its lanes, so each lane takes several vectors.
  const int usual = feature < 0 ? std::max(std::min(covering, 8), covering / 2)
                                : std::min(covering, entry && vector > 1 ? 16 : 32);
  if (on_gpu && (feature >= 0 || sum))
    lanes = static_cast<int>(std::min(config.get("lanes", usual), 32 / config.get("splits", 1)));
  if (feature >= 0) tiles = ceil_div(vectors, lanes);
}

void Schedule::split_main_loop(const Sizes& sizes, const Config& config) {
  const auto entries = static_cast<double>(entry ? sizes.entries[entry->target] : sizes.of(range));
  const auto rows = static_cast<double>(entry ? std::max<int64_t>(sizes.of(entry->indices[mode]), 1) : 1);
  for (const char* name : {"width", "partitions", "widest", "block"}) {
    if (entry && config.has(name)) format.add(name, config[name]);
  }
  if (entry && format.text().empty() && config.get("sorted", -1) != 0 && config.get("piece", 1) > 0)
    format.add("sorted", 1);

  unroll = static_cast<int>(config.get("unroll", on_gpu ? 4 : 1));
  const bool has_positions = is_listed() && !format.has("sorted");
  const bool has_spare_registers = reduction && reduction->op == Op::sum;
  prefetches = entry && !has_positions && config.get("prefetch", on_gpu && has_spare_registers) != 0;
  // Splits help in three ways. They coalesce narrow groups' reads of the indices, they fill the GPU when
  // there are few rows, and they shorten long rows.
  const double groups = kResidentThreads / (lanes * static_cast<double>(item_count));
  const double wanted =
      std::max({rows < groups ? 2 * groups / rows : 1, is_listed() ? 1.0 : 4.0, 32.0 / lanes / lanes,
                entry && items.empty() ? entries / rows / (4 * unroll) : 1});
  if (on_gpu) {
    const int usual = power_of_two_within(std::min(wanted, 1.5 * entries / rows / unroll), 1, 32 / lanes);
    splits = static_cast<int>(config.get("splits", usual));
  }

  const int scalar = size_of(sizes.accumulator);
  const int vectors = !reduction ? 0 : reduction->op == Op::sum ? 1 : reduction->op == Op::max ? 2 : 3;
  state_bytes = int64_t{vectors} * lanes * (feature >= 0 ? vector : 1) * scalar;
  // A piece is near to one group's share of all the entries, but long enough that the partial results fit in
  // kMostPartialBytes.
  const double share = on_gpu ? std::clamp(entries / groups / 2, 16.0 * splits, 128.0 * splits) : 256;
  const double least = std::max(entries * static_cast<double>(state_bytes * item_count) / kMostPartialBytes,
                                entry ? 64 : std::sqrt(entries));
  piece =
      static_cast<int>(config.get("piece", power_of_two_within(std::max(share, 2 * least - 1), 1, 1 << 30)));
}

}  // namespace opsmith::sparse::expression
