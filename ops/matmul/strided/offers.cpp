// Which tilings are worth offering.
#include <algorithm>
#include <utility>
#include <vector>

#include "tiling.h"

namespace opsmith::strided {
namespace {

constexpr double kMostFlops = 6e10;  // Larger products can afford to pack their operands for a faster kernel.
constexpr int kShortestForWarps = 8;  // With fewer terms, split float32 is less accurate than FMAs.
constexpr int kOffersForEachWorker = 12;
constexpr double kMaxSlowdown = 2.5;  // Tilings estimated slower than this times the best aren't offered.
/// Padding against bank conflicts adds to the shared memory that is counted here.
constexpr double kRoomForPadding = 0.6;

struct Estimated {
  Tiling tiling;
  Cost cost;
  double seconds = cost.seconds();
};

class Search {
 public:
  explicit Search(const Problem& problem)
      : problem_(problem), gemm_(product_of(problem)), inner_(gemm_.batch.size() > 0 ? gemm_.batch[-1] : 1) {}

  /// The best tilings for one shape of worker, best first.
  std::vector<Estimated> best_for(WorkerShape worker) {
    found_.clear();
    const int most = worker.is_warp ? kMaxThreads / 32 : kMaxThreads;
    if (!suits(worker)) return {};
    for (const int across : counts(ceil_div(gemm_.n, worker.columns), std::min(most, 32))) {
      for (const int down : counts(ceil_div(gemm_.m, worker.rows), most / across)) {
        if (down * worker.rows * 4 >= std::min<int64_t>(across * worker.columns, gemm_.n))
          fill_block({.worker = worker, .down = down, .across = across}, most / (down * across));
      }
    }
    std::ranges::stable_sort(found_, {}, &Estimated::seconds);
    if (found_.size() > kOffersForEachWorker)
      found_.erase(found_.begin() + kOffersForEachWorker, found_.end());
    return found_;
  }

 private:
  bool suits(WorkerShape worker) const {
    const bool is_float = gemm_.a.dtype == DType::float32;
    const bool is_smallest = worker.columns == (worker.is_warp ? 8 : 1);
    if (!is_smallest && (worker.rows >= 2 * gemm_.m || worker.columns >= 2 * gemm_.n)) return false;
    if (worker.is_warp) return !is_float || gemm_.k >= kShortestForWarps;
    return std::min(gemm_.n, gemm_.k) <= (is_float ? 64 : 16);
  }

  /// Numbers of workers that divide `needed` nearly evenly, about a factor of 2 apart, and up to `most`.
  static std::vector<int> counts(int64_t needed, int most) {
    std::vector<int> found;
    for (int limit = most; limit >= std::max(1, most / 32); limit /= 2) {
      const auto even = static_cast<int>(ceil_div(needed, ceil_div(needed, limit)));
      if (found.empty() || even < found.back()) found.push_back(even);
    }
    return found;
  }

  /// The block's other workers take parts of K, or further matrices.
  void fill_block(Tiling t, int spare) {
    const int step = t.worker.is_warp ? 32 / size_of(gemm_.a.dtype) : 4;
    for (t.parts = 1; t.parts <= std::min(spare, 32) && (t.parts == 1 || t.parts * step <= gemm_.k);
         t.parts *= 2) {
      for (const int share : {1, 2, 8}) {
        const int matrices = std::max(1, spare / t.parts / share);
        if (share > 1 && std::min<int64_t>(matrices, inner_) == t.matrices) continue;
        t.matrices = static_cast<int>(std::min<int64_t>(matrices, inner_));
        const bool leaves_work =
            t.parts * t.matrices * 4 <= spare && t.parts < 32 && 2 * t.parts * step <= gemm_.k;
        if (!leaves_work) split_k(t, step);
      }
    }
  }

  void split_k(Tiling t, int step) {
    const int64_t tiles = ceil_div(gemm_.m, t.down * t.worker.rows) *
                          ceil_div(gemm_.n, t.across * t.worker.columns) *
                          ceil_div(gemm_.batches(), t.matrices);
    const int64_t most =
        std::min({4 * problem_.gpu().multiprocessors / tiles, gemm_.k / (t.parts * step), int64_t{256}});
    for (t.splits = 1; t.splits == 1 || t.splits <= most; t.splits *= t.splits < 8 ? 2 : 3) stage(t, step);
  }

  /// All of K goes into one stage where it fits, and otherwise into stages of either of two sizes.
  void stage(Tiling t, int step) {
    const int64_t rows = std::min<int64_t>(t.down * t.worker.rows, gemm_.m) +
                         std::min<int64_t>(t.across * t.worker.columns, gemm_.n);
    const int64_t bytes_for_term = rows * t.matrices * size_of(gemm_.a.dtype);
    const int64_t terms = round_up(ceil_div(gemm_.k, t.splits), 8);
    const int64_t unit = std::max(t.parts * step, 16);
    const auto consider = [&](int64_t depth) {
      t.depth = static_cast<int>(depth);
      const Schedule schedule(gemm_, t, problem_.gpu(), false);
      if (schedule.blocks <= INT32_MAX && static_cast<double>(schedule.shared_bytes) <=
                                              kRoomForPadding * problem_.gpu().shared_memory_per_block)
        found_.push_back({t, cost_of(problem_, gemm_, t, schedule)});
    };
    if (terms * bytes_for_term <= 72 << 10 && terms <= kLongestStage) consider(terms);
    int64_t last = 0;
    for (const int bytes : {10 << 10, 22 << 10}) {
      const int64_t depth = std::max(bytes / bytes_for_term / unit, int64_t{1}) * unit;
      if (depth != std::exchange(last, depth) && 2 * depth < terms) consider(depth);
    }
  }

  const Problem& problem_;
  Gemm gemm_;
  int64_t inner_;
  std::vector<Estimated> found_;
};

}  // namespace

void offer_tilings(const Problem& problem, std::span<const WorkerShape> workers, Offers& offers) {
  Search search(problem);
  require(problem.flops() <= kMostFlops, "it is for products of up to ", kMostFlops, " FLOP");
  std::vector<Estimated> all;
  for (const WorkerShape worker : workers)
    std::ranges::copy(search.best_for(worker), std::back_inserter(all));
  require(!all.empty(), "no tiling fits");
  std::ranges::stable_sort(all, {}, &Estimated::seconds);
  for (const auto& [tiling, cost, seconds] : all) {
    if (seconds <= kMaxSlowdown * all.front().seconds) offers.add(tiling.config(), cost);
    if (!offers.exhaustive()) return;
  }
}

}  // namespace opsmith::strided
