// Computes occupancy: how many of a kernel's warps fit on one SM.
#pragma once

#include <optional>
#include <string_view>

#include "opsmith/sass.h"

namespace opsmith::sass {

/// The driver reserves this much shared memory in each block, from sm_80 on.
inline constexpr int kReservedSharedBytes = 1024;

/// Returns 90 for "sm_90a", and 0 for anything that isn't an architecture.
int compute_capability(std::string_view arch);

/// Returns nothing for an architecture whose limits aren't known.
std::optional<Occupancy> theoretical_occupancy(const KernelReport& kernel,
                                               std::optional<int> threads_per_block);

}  // namespace opsmith::sass
