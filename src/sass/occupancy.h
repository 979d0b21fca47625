// How many of a kernel's warps fit on one multiprocessor.
#pragma once

#include <optional>
#include <string_view>

#include "opsmith/sass.h"

namespace opsmith::sass {

/// Shared memory that the driver takes from each block, from sm_80 on.
inline constexpr int kReservedSharedBytes = 1024;

/// 90 for "sm_90a"; 0 for anything that isn't an architecture.
int compute_capability(std::string_view arch);

/// Nothing for an architecture whose limits aren't known.
std::optional<Occupancy> theoretical_occupancy(const KernelReport& kernel,
                                               std::optional<int> threads_per_block);

}  // namespace opsmith::sass
