// The path of opsmith/cuda/for_each.h in release 0.1.0. It is host API, and doesn't compile under NVRTC.
#include "opsmith/cuda/for_each.h"
