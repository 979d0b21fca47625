#pragma once

#include <functional>
#include <vector>

namespace opsmith {

/// The formats that this thread prepares in its scope are freed at its end, unless another thread has used
/// them. So a race doesn't leave a matrix holding the format of every loser. Only the outermost one counts.
class TrialFormats {
 public:
  TrialFormats();
  TrialFormats(const TrialFormats&) = delete;
  TrialFormats& operator=(const TrialFormats&) = delete;
  ~TrialFormats();

 private:
  friend class Prepared;
  std::vector<std::function<void()>> drops_;
};

}  // namespace opsmith
