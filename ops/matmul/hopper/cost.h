#pragma once

#include "tiling.h"

namespace opsmith::hopper {

/// How long a tiling takes, with operands that aren't in L2.
double estimated_seconds(const Problem& problem, const Product& product, const Tiling& tiling);

}  // namespace opsmith::hopper
