// Turns floats into the codes of one block of a quantised tensor, with the same bits on the host and a GPU.
#pragma once

#include <cfloat>

#include "opsmith/device/element.h"

namespace opsmith {

/// In the order of the words of a `format` argument.
enum class Format : uint8_t { int4, int8, e4m3, e5m2 };
inline constexpr const char* kFormats = "int4 int8 float8_e4m3fn float8_e5m2";

/// The span of a block's values, with 0 among them. A NaN stays.
struct alignas(8) Range {
  float low = 0;
  float high = 0;

  OPSMITH_HOST_DEVICE void add(Range other) {
#ifdef __CUDA_ARCH__
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(low) : "f"(other.low));
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(high) : "f"(other.high));
#else
    low = other.low < low || std::isnan(other.low) ? other.low : low;
    high = other.high > high || std::isnan(other.high) ? other.high : high;
#endif
  }
};

class Encoder {
 public:
  /// A block that holds an infinity or a NaN gets a scale of NaN, so that it isn't lost.
  OPSMITH_HOST_DEVICE Encoder(Format format, bool symmetric, Range range) : format_(format) {
    const float largest = format == Format::int4   ? 7
                          : format == Format::int8 ? 127
                          : format == Format::e4m3 ? 448
                                                   : 57344;
    const float steps = 2 * largest + 1;
    scale = symmetric ? fmaxf(range.high, -range.low) / largest : range.high / steps - range.low / steps;
    scale = range.high <= FLT_MAX && range.low >= -FLT_MAX ? fmaxf(scale, FLT_MIN) : NAN;
    inverse_ = 1 / scale;
    least_ = format == Format::int4 ? 0 : -128;
    most_ = least_ + steps;
    zero = symmetric ? least_ + largest + 1 : least_ + fminf(fmaxf(rintf(-range.low / scale), 0), steps);
  }

  /// Two codes, a byte each, with the first in the low byte. Under a scale of NaN they mean nothing.
  OPSMITH_HOST_DEVICE uint32_t pair(float first, float second) const {
    const float2 both{divided(first), divided(second)};
    if (format_ == Format::e4m3) return __nv_cvt_float2_to_fp8x2(both, __NV_SATFINITE, __NV_E4M3);
    if (format_ == Format::e5m2) return __nv_cvt_float2_to_fp8x2(both, __NV_SATFINITE, __NV_E5M2);
    return integer(both.x) | integer(both.y) << 8;
  }

  float scale;
  float zero;  ///< the integer code of 0

 private:
  /// One Newton step gives the rounded quotient. A GPU's own division is slow for zeros, which are common.
  OPSMITH_HOST_DEVICE float divided(float x) const {
    const float guess = x * inverse_;
    return fmaf(fmaf(-guess, scale, x), inverse_, guess);
  }
  /// Adding 1.5 × 2^23 rounds to even, and leaves the integer in the low bits.
  OPSMITH_HOST_DEVICE uint32_t integer(float x) const {
    constexpr float kRounder = 0x1.8p23F;
    const float code = fminf(fmaxf(x, least_ - zero), most_ - zero) + kRounder + zero;
    uint32_t bits;
    memcpy(&bits, &code, sizeof bits);
    return bits & 0xff;
  }

  Format format_;
  float inverse_, least_, most_;
};

}  // namespace opsmith
