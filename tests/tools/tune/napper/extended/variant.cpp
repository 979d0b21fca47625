#include "../nap.h"

const opsmith::KernelOf<Nap<MICROSECONDS, ERROR>> kernel({.name = KERNEL_NAME,
                                                          .operators = "napper",
                                                          .device = opsmith::DeviceKind::cpu});
