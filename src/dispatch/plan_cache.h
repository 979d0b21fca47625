#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>

#include "core/fork.h"
#include "opsmith/decision.h"

namespace opsmith {

/// A thread-safe cache that drops its least recently used plan when full. It must never be destroyed.
class PlanCache {
 public:
  using Entry = std::shared_ptr<const Decision>;

  explicit PlanCache(size_t capacity) : capacity_(capacity) {}

  Entry find(std::string_view key) {
    const std::lock_guard lock(mutex_);
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    recent_.splice(recent_.begin(), recent_, found->second);
    return found->second->second;
  }

  void insert(std::string key, Entry entry) {
    Entries evicted;  // destroyed after the lock is released: freeing a vendor's plan can be slow
    const std::lock_guard lock(mutex_);
    if (index_.contains(key)) return;
    recent_.emplace_front(std::move(key), std::move(entry));
    index_.emplace(recent_.front().first, recent_.begin());
    if (recent_.size() > capacity_) {
      index_.erase(recent_.back().first);
      evicted.splice(evicted.begin(), recent_, std::prev(recent_.end()));
    }
  }

  void clear() {
    Entries evicted;
    const std::lock_guard lock(mutex_);
    index_.clear();
    evicted.swap(recent_);
  }

  size_t size() const {
    const std::lock_guard lock(mutex_);
    return recent_.size();
  }

 private:
  using Entries = std::list<std::pair<std::string, Entry>>;

  size_t capacity_;
  mutable ForkSafeMutex mutex_;
  Entries recent_;
  std::unordered_map<std::string_view, Entries::iterator> index_;
};

}  // namespace opsmith
