#include "opsmith/prepared.h"

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "core/fork.h"
#include "core/trial_formats.h"
#include "cuda/device.h"

namespace opsmith {
namespace {

thread_local TrialFormats* trial = nullptr;

}  // namespace

struct Prepared::Formats {
  struct Held {
    std::unique_ptr<Format> format;
    const TrialFormats* only_for;  ///< null once anyone else has used it
    std::vector<Held*> parts;      ///< the formats that its making used, into which it may point

    void keep() {
      if (!std::exchange(only_for, nullptr)) return;
      for (Held* part : parts) part->keep();
    }
  };

  const Format& use(Held& held) {
    if (held.only_for != trial) held.keep();
    if (!making.empty()) making.back().push_back(&held);
    return *held.format;
  }

  Held make(Format* (*build)(const void*), const void* function) {
    making.emplace_back();
    try {
      Held held{std::unique_ptr<Format>(build(function)), trial, std::move(making.back())};
      making.pop_back();
      return held;
    } catch (...) {
      making.pop_back();
      throw;
    }
  }

  std::shared_ptr<void> alive = std::make_shared<bool>();  // a format may itself own a prepared argument
  RobustMutex mutex;                                       // one format may be built from another
  std::map<std::string, Held, std::less<>> by_key;
  Device device;  ///< that they are on, which the argument can't be asked while it is destroyed
  std::vector<std::vector<Held*>> making;  ///< the parts so far of each format that is being made
};

TrialFormats::TrialFormats() {
  if (!trial) trial = this;
}

TrialFormats::~TrialFormats() {
  if (trial != this) return;
  trial = nullptr;
  for (; !drops_.empty(); drops_.pop_back()) drops_.back()();
}

Prepared::Prepared() : formats_(new Formats) {}

Prepared::~Prepared() {
  release_on(formats_->device, [&] { delete formats_; });
}

const Prepared::Format& Prepared::find_format(const Context& context, const Text& key,
                                              Format* (*build)(const void*), const void* function) const {
  const std::lock_guard lock(formats_->mutex);
  if (formats_->mutex.depth() == 1) formats_->making.clear();  // A fork may have cut another thread short.
  if (const auto found = formats_->by_key.find(key.c_str()); found != formats_->by_key.end())
    return formats_->use(found->second);
  expect<Error>(!context.capturing(), "format ", key,
                " can't be prepared during graph capture: make the same call once before capturing");
  formats_->device = device();
  const OutsideCapture outside(formats_->device);  // of other threads
  Formats::Held made = formats_->make(build, function);
  if (trial) {
    trial->drops_.emplace_back(
        [weak = std::weak_ptr(formats_->alive), formats = formats_, key, owner = trial] {
          if (weak.expired()) return;
          const std::lock_guard lock(formats->mutex);
          const auto found = formats->by_key.find(key.c_str());
          if (found != formats->by_key.end() && found->second.only_for == owner) formats->by_key.erase(found);
        });
  }
  return formats_->use(formats_->by_key[key.c_str()] = std::move(made));
}

}  // namespace opsmith
