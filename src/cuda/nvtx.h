#pragma once

#include <nvtx3/nvToolsExt.h>

namespace opsmith {

/// Names a scope on a profiler's timeline. With no profiler attached, each end tests one pointer.
class NvtxRange {
 public:
  explicit NvtxRange(const char* name) { nvtxRangePushA(name); }
  NvtxRange(const NvtxRange&) = delete;
  NvtxRange& operator=(const NvtxRange&) = delete;
  ~NvtxRange() { nvtxRangePop(); }
};

}  // namespace opsmith
