// Mutexes that a forked child can still take. The child has only the thread that forked, so an ordinary mutex
// that another thread held would stay locked for ever.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>

namespace opsmith {

/// Makes fork() wait for this mutex, so that the child finds it free and its data whole. The mutex must last
/// as long as the process. Its holder must not wait for another such mutex, nor for Python's lock.
void hold_across_fork(std::mutex& mutex);

/// A mutex that is held across fork(), on those terms.
struct ForkSafeMutex : std::mutex {
  ForkSafeMutex() { hold_across_fork(*this); }
};

/// A recursive mutex for work that is too long for fork() to wait for. The child takes it over from a thread
/// that it doesn't have.
class RobustMutex {
 public:
  void lock();
  bool try_lock();
  void unlock();

  /// How many times the calling thread, which must hold it, has locked it.
  int depth() const { return depth_; }

 private:
  std::atomic<uint32_t> owner_ = 0;
  int depth_ = 0;
};

}  // namespace opsmith
