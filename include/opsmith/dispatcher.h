#pragma once

#include <functional>
#include <optional>
#include <string_view>

#include "opsmith/decision.h"

namespace opsmith {

/// The calling thread's settings.
struct Modes {
  bool tuning = false;         ///< a call with no stored winner races its kernels first
  bool deterministic = false;  ///< only deterministic plans may run
  bool untuned = false;        ///< stored winners are ignored and nothing is raced, as on a new machine
};
Modes& modes();

/// Sets the thread's modes for a scope.
class ScopedModes {
 public:
  explicit ScopedModes(Modes wanted) : saved_(modes()) { modes() = wanted; }
  ScopedModes(const ScopedModes&) = delete;
  ScopedModes& operator=(const ScopedModes&) = delete;
  ~ScopedModes() { modes() = saved_; }

 private:
  Modes saved_;
};

/// Knows measured winners. The tuner is one; the dispatcher works without.
class Advisor {
 public:
  virtual ~Advisor() = default;
  /// The stored winner among the kernels that `selector` allows. If the caller `would_race`, it counts only
  /// if it has met all of them as they are now.
  virtual std::optional<Candidate> recall(const Problem& problem, std::string_view selector,
                                          bool would_race) = 0;
  /// The same for the nearest problem that differs only a little in its sizes.
  virtual std::optional<Candidate> recall_nearby(const Problem& problem, std::string_view selector,
                                                 bool would_race) = 0;
  /// Races those kernels and stores the winner. `call` holds the caller's tensors, or is null for a child.
  virtual std::optional<Candidate> race(const Context& context, const Problem& problem, const Call* call,
                                        std::string_view selector) = 0;
};

/// Turns calls into plans, and caches them. Thread-safe.
///
/// A `selector` is empty, a kernel's family or name, or "name:setting=value,..." for the configurations that
/// have those settings. A selected kernel runs or Unsupported is thrown: there is no falling back.
class Dispatcher {
 public:
  static constexpr size_t kCacheCapacity = 2048;

  static Dispatcher& global();

  /// The stored winner, else a nearby problem's, else the best estimate. The call may lack its outputs.
  /// `before_planning` is called only if no plan is cached, so that a caller can let go of a lock.
  std::shared_ptr<const Decision> decide(const Context& context, const Call& call,
                                         std::string_view selector = {},
                                         const std::function<void()>& before_planning = {});

  /// While this stays the same, a caller may keep a decision and not ask again for the same problem and
  /// modes. It is empty while every call must come here: under capture, or while decisions are observed or
  /// logged.
  std::optional<uint64_t> epoch_for_reuse(const Context& context) const;

  /// Asks each selected kernel about a completed problem. `exhaustive` is passed on to the kernels.
  static Candidates candidates(const Context& context, const Problem& problem, std::string_view selector,
                               bool exhaustive);
  /// Builds one candidate's plan, bypassing the cache. Throws Unsupported if the kernel declines after all.
  std::shared_ptr<Decision> plan(const Context& context, const Problem& problem, const Candidate& candidate);

  /// The advisor must outlive all calls.
  void set_advisor(Advisor* advisor);
  /// Sees each decision but those for child plans, on the thread that asked for it. Null for none.
  using Observer = void (*)(const Call& call, const Decision& decision);
  void set_observer(Observer observer);
  /// Forgets the cached plans. Those that are running or captured live on.
  void invalidate();
  size_t cached_plans() const;

 private:
  Dispatcher();

  std::shared_ptr<Decision> choose(const Context& context, const Problem& problem, const Call& call,
                                   std::string_view selector);

  struct State;
  State* state_;  // never freed: plans must not outlive the vendor libraries at exit
};

}  // namespace opsmith
