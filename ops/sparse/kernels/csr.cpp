// CSR as it stands, with its rows dealt evenly to groups of threads. It copies nothing of the matrix.
#include <cstdlib>

#include "../estimate.h"

namespace opsmith::sparse {
namespace {

constexpr int kLongestPiece = 4096;

Config config_of(const Schedule& schedule) {
  return {{"lanes", schedule.lanes},
          {"rows_per_block", schedule.rows_per_block},
          {"coarsening", schedule.coarsening},
          {"piece", schedule.piece}};
}

int trial(const char* name, int fallback) {
  const char* given = std::getenv(name);
  return given ? static_cast<int>(std::strtol(given, nullptr, 10)) : fallback;
}

Schedule schedule_of(const Config& config) {
  return {static_cast<int>(config["lanes"]),
          static_cast<int>(config["rows_per_block"]),
          static_cast<int>(config["coarsening"]),
          static_cast<int>(config["piece"]),
          trial("OPSMITH_UNROLL", 4),
          trial("OPSMITH_LOCKSTEP", 0),
          trial("OPSMITH_ACROSS", 0),
          trial("OPSMITH_ORDER", 2)};
}

double steps_from(const Schedule& best, const Schedule& other) {
  return 0.8 * steps_between(best.lanes, other.lanes) +
         1.1 * steps_between(best.coarsening, other.coarsening) +
         0.9 * steps_between(best.lanes * best.rows_per_block, other.lanes * other.rows_per_block) +
         (other.piece == 0 ? 4 : steps_between(best.piece, other.piece));
}

class Csr : public Composed {
 public:
  static void offer(const Problem& problem, Offers& offers) {
    const Schedule best = Schedule::suited_to(problem);
    const double seconds = gather_seconds(problem);
    if (!offers.exhaustive()) return offers.add(config_of(best), seconds);
    for (const int lanes : {4, 8, 16, 32}) {
      for (int threads = 64; threads <= 1024; threads *= 2) {
        for (int coarsening = 1; coarsening <= most_coarsening(problem); ++coarsening) {
          for (int piece = 0; piece <= kLongestPiece; piece = std::max(2 * piece, 4)) {
            const Schedule schedule{lanes, threads / lanes, coarsening, piece};
            offers.add(config_of(schedule), with_steps(seconds, steps_from(best, schedule)));
          }
        }
      }
    }
  }

  Csr(const Problem& problem, Planner& planner)
      : Composed(problem, planner, {}, {}, schedule_of(planner.config())) {}
};

const KernelOf<Csr> kernel({.name = "cuda.csr", .operators = "spmm"});

}  // namespace
}  // namespace opsmith::sparse
