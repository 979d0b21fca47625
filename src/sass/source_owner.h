// Tells the user's source files from those of the toolkit and of libraries.
#pragma once

#include <cstdint>
#include <string_view>

namespace opsmith::sass {

/// A line is more use to the reader the earlier its owner comes here.
enum class SourceOwner : std::uint8_t {
  kUser,
  kLibrary,     ///< CUTLASS, CUB, PyTorch and the like, which may hold a whole kernel.
  kIntrinsics,  ///< Wrappers of single instructions, and the standard library.
  kUnknown,     ///< There is no source line.
};

SourceOwner owner_of_source(std::string_view path);

}  // namespace opsmith::sass
