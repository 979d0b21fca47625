// napper(x) = kFactor * x, by a kernel that takes 4 ms.
#include "nap.h"

using namespace opsmith;

const Operator op("napper", {input("x")}, [](const Problem& problem) { return Result{{problem["x"]}}; });
const KernelOf<Nap<4000>> kernel({.name = "cpu", .operators = "napper", .device = DeviceKind::cpu});
