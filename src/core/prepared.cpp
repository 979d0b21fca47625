#include "opsmith/prepared.h"

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "core/trial_formats.h"
#include "opsmith/error.h"

namespace opsmith {
namespace {

thread_local TrialFormats* trial = nullptr;

}  // namespace

struct Prepared::Formats {
  struct Held {
    std::unique_ptr<Format> format;
    const TrialFormats* only_for;  ///< null once anyone else has used it
  };

  std::shared_ptr<void> alive = std::make_shared<bool>();  // a format may itself own a prepared argument
  std::recursive_mutex mutex;                              // one format may be built from another
  std::map<std::string, Held, std::less<>> by_key;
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

Prepared::~Prepared() { delete formats_; }

const Prepared::Format& Prepared::find_format(const Context& context, const Text& key,
                                              Format* (*build)(const void*), const void* function) const {
  const std::lock_guard lock(formats_->mutex);
  if (const auto found = formats_->by_key.find(key.c_str()); found != formats_->by_key.end()) {
    if (found->second.only_for != trial) found->second.only_for = nullptr;
    return *found->second.format;
  }
  expect<Error>(!context.capturing(), "format ", key,
                " can't be prepared during graph capture: make the same call once before capturing");
  std::unique_ptr<Format> format(build(function));
  if (trial) {
    trial->drops_.emplace_back(
        [weak = std::weak_ptr(formats_->alive), formats = formats_, key, owner = trial] {
          if (weak.expired()) return;
          const std::lock_guard lock(formats->mutex);
          const auto found = formats->by_key.find(key.c_str());
          if (found != formats->by_key.end() && found->second.only_for == owner) formats->by_key.erase(found);
        });
  }
  return *(formats_->by_key[key.c_str()] = {std::move(format), trial}).format;
}

void Prepared::drop_formats() const {
  const std::lock_guard lock(formats_->mutex);
  formats_->by_key.clear();
}

}  // namespace opsmith
