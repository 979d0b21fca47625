#pragma once

#include <initializer_list>
#include <string>
#include <vector>

namespace opsmith {

/// Names for `Cost::model`, such as "cudnn.depthwise.half", with one word from each list. A name that has no
/// factors of its own takes those of the name without its last word, so the lists that matter most go first.
class CostModels {
 public:
  CostModels(const char* stem, std::initializer_list<std::initializer_list<const char*>> lists)
      : names_{stem} {
    for (const auto& words : lists) {
      std::vector<std::string> longer;
      for (const std::string& name : names_) {
        for (const char* word : words) longer.push_back(name + "." + word);
      }
      names_ = std::move(longer);
      lengths_.push_back(words.size());
    }
  }

  /// It takes a place in each list.
  const char* operator()(std::initializer_list<int> places) const {
    size_t index = 0;
    for (auto length = lengths_.begin(); const int place : places) index = index * *length++ + place;
    return names_[index].c_str();
  }

 private:
  std::vector<std::string> names_;
  std::vector<size_t> lengths_;
};

}  // namespace opsmith
