// These functions draw one element of each distribution. They use only correctly rounded operations and are
// compiled without FMA, so the host and the device give the same bits.
#pragma once

#include <cmath>
#include <cstring>

#include "opsmith/element.h"
#include "opsmith/random.h"

namespace opsmith::random {

/// Describes a dtype's finite values.
struct Range {
  double lowest;
  double highest;
  int min_exponent;  ///< the least exponent of a normal number
  int max_exponent;
  int fraction_bits;
};

/// Each element has its own random sequence, which is seeded by its index.
class SplitMix64 {
 public:
  OPSMITH_HOST_DEVICE SplitMix64(uint64_t seed, uint64_t index)
      : state_(mix(mix(seed + kStep) + index * kStep)) {}

  OPSMITH_HOST_DEVICE uint64_t next() { return mix(state_ += kStep); }
  /// Returns a number in [0, 1).
  OPSMITH_HOST_DEVICE double uniform() { return static_cast<double>(next() >> 11) * 0x1p-53; }
  /// Returns an integer from `low` to `high`, both included.
  OPSMITH_HOST_DEVICE double between(double low, double high) {
    return low + floor(uniform() * (high - low + 1));
  }

 private:
  static constexpr uint64_t kStep = 0x9e3779b97f4a7c15;

  OPSMITH_HOST_DEVICE static uint64_t mix(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    return x ^ (x >> 31);
  }

  uint64_t state_;
};

/// Computes log(x) for x in (0, 1] by the series of atanh.
OPSMITH_HOST_DEVICE inline double logarithm(double x) {
  int exponent = 0;
  double mantissa = frexp(x, &exponent);
  if (mantissa < 0.70710678118654752) {
    mantissa *= 2;
    --exponent;
  }
  const double z = (mantissa - 1) / (mantissa + 1);
  const double s = z * z;
  const double series =
      1 + s * (1. / 3 + s * (1. / 5 + s * (1. / 7 + s * (1. / 9 + s * (1. / 11 + s * (1. / 13))))));
  return 2 * z * series + exponent * 0.69314718055994531;
}

/// Computes sin(x) for |x| up to pi/2 by its Taylor series.
OPSMITH_HOST_DEVICE inline double sine(double x) {
  const double s = x * x;
  const double tail = 1 - s * (1. / 72) * (1 - s * (1. / 110) * (1 - s * (1. / 156) * (1 - s * (1. / 210))));
  return x * (1 - s * (1. / 6) * (1 - s * (1. / 20) * (1 - s * (1. / 42) * tail)));
}

/// Uses the Box-Muller transform.
OPSMITH_HOST_DEVICE inline double standard_normal(SplitMix64& bits) {
  const double radius = sqrt(-2 * logarithm(1 - bits.uniform()));
  return radius * sine((bits.uniform() - 0.5) * 3.14159265358979324);
}

OPSMITH_HOST_DEVICE inline double special_value(SplitMix64& bits, const Range& range) {
  const double sign = bits.next() & 1 ? -1 : 1;
  switch (bits.next() % 6) {
    case 0:
      return NAN;
    case 1:
      return sign * INFINITY;
    case 2:
      return sign * 0.0;
    case 3:
      return sign < 0 ? range.lowest : range.highest;
    case 4:
      return ldexp(sign, range.min_exponent);
    default:
      return ldexp(sign, range.min_exponent - range.fraction_bits);
  }
}

OPSMITH_HOST_DEVICE inline double draw(const Distribution& d, const Range& range, bool whole,
                                       SplitMix64& bits) {
  switch (d.kind) {
    case Distribution::Kind::uniform: {
      const double value = d.first + bits.uniform() * (d.second - d.first);
      return whole ? floor(value) : value;
    }
    case Distribution::Kind::normal:
      return d.first + d.second * standard_normal(bits);
    case Distribution::Kind::small_integers:
      return bits.between(fmax(d.first, range.lowest), fmin(d.second, range.highest));
    case Distribution::Kind::wide_exponents: {
      const auto within = [&](double exponent) {
        return fmin(fmax(exponent, range.min_exponent), range.max_exponent);
      };
      const int exponent = static_cast<int>(bits.between(within(d.first), within(d.second)));
      const double magnitude = fmin(ldexp(1 + bits.uniform(), exponent), range.highest);
      return range.lowest < 0 && (bits.next() & 1) ? -magnitude : magnitude;
    }
    case Distribution::Kind::special_values:
      return bits.uniform() < d.first ? special_value(bits, range) : standard_normal(bits);
    case Distribution::Kind::constant:
      break;
  }
  return d.first;
}

/// Rounds to T. NaN gets a fixed bit pattern, because host and device conversions give different ones.
template <class T>
OPSMITH_HOST_DEVICE T narrow(double value, const Range& range) {
  if constexpr (std::is_integral_v<T>) {
    if (value != value) return T(0);
    if (std::is_same_v<T, int64_t> && value >= 0x1p63) return static_cast<T>(INT64_MAX);
    return static_cast<T>(rint(fmin(fmax(value, range.lowest), range.highest)));
  } else {
    T result;
    if (value != value) {
      const uint64_t quiet_nan = ~uint64_t{0} >> (65 - 8 * sizeof(T));
      memcpy(static_cast<void*>(&result), &quiet_nan, sizeof(T));
    } else if constexpr (std::is_same_v<T, __nv_fp8_e5m2>) {
      result.__x = __nv_cvt_double_to_fp8(value, __NV_NOSAT, __NV_E5M2);
    } else {
      result = T(value);
    }
    return result;
  }
}

template <class T>
OPSMITH_HOST_DEVICE T element(const Distribution& distribution, const Range& range, uint64_t seed,
                              int64_t index) {
  SplitMix64 bits(seed, index);
  const double value = draw(distribution, range, std::is_integral_v<T>, bits);
  if constexpr (kIsComplex<T>) {
    const bool real_only = distribution.kind == Distribution::Kind::constant;
    const double imag = real_only ? 0 : draw(distribution, range, false, bits);
    return {narrow<typename T::Real>(value, range), narrow<typename T::Real>(imag, range)};
  } else {
    return narrow<T>(value, range);
  }
}

}  // namespace opsmith::random
