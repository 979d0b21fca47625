// Runs NVRTC. Nothing here needs a GPU or a driver.
#pragma once

#include <string>
#include <vector>

#include "opsmith/context.h"

namespace opsmith::jit {

/// Returns the user's options, which are separated by spaces and may be quoted, together with Opsmith's own.
std::vector<std::string> nvrtc_options(const Gpu& gpu, const char* user_options);

/// Returns text that tells one release of NVRTC from another.
std::string nvrtc_identity();

struct Binary {
  std::string image;   ///< a cubin, or PTX if NVRTC doesn't know the GPU
  std::string symbol;  ///< the kernel's mangled name
  bool has_pdl_wait = false;
};

/// Compiles the kernel that the C++ expression `name` names. A failure is an Error with NVRTC's log.
Binary run_nvrtc(const char* source, const char* name, const std::vector<std::string>& options);

}  // namespace opsmith::jit
