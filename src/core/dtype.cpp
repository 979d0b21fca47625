#include "opsmith/dtype.h"

#include "core/words.h"
#include "opsmith/error.h"

namespace opsmith {
namespace {

constexpr const char* kNames[kDTypeCount] = {
    "float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int8",
    "uint8",   "int32",   "int64",   "bool",     "complex64",     "complex128",
};

}  // namespace

const char* name_of(DType dtype) { return kNames[static_cast<int>(dtype)]; }

DType dtype_named(const char* name) {
  for (int i = 0; i < kDTypeCount; ++i) {
    if (std::string_view(kNames[i]) == name) return static_cast<DType>(i);
  }
  throw WrongType("dtype ", name, " is not one of ", join(kNames));
}

void write(Text& text, DType dtype) { text.add(name_of(dtype)); }

}  // namespace opsmith
