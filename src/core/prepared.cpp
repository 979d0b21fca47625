#include "opsmith/prepared.h"

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "opsmith/error.h"

namespace opsmith {

struct Prepared::Formats {
  std::recursive_mutex mutex;  // one format may be built from another
  std::map<std::string, std::unique_ptr<Format>, std::less<>> by_key;
};

Prepared::Prepared() : formats_(new Formats) {}

Prepared::~Prepared() { delete formats_; }

const Prepared::Format& Prepared::find_format(const Context& context, const Text& key,
                                              Format* (*build)(const void*), const void* function) const {
  const std::lock_guard lock(formats_->mutex);
  if (const auto found = formats_->by_key.find(key.c_str()); found != formats_->by_key.end()) {
    return *found->second;
  }
  expect<Error>(!context.capturing(), "format ", key,
                " can't be prepared during graph capture: make the same call once before capturing");
  std::unique_ptr<Format> format(build(function));
  return *(formats_->by_key[key.c_str()] = std::move(format));
}

void Prepared::drop_formats() const {
  const std::lock_guard lock(formats_->mutex);
  formats_->by_key.clear();
}

}  // namespace opsmith
