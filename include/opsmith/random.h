#pragma once

#include "opsmith/context.h"
#include "opsmith/parameter.h"

namespace opsmith {

/// What `fill` draws. Each part of a complex number is drawn on its own; integers are rounded and clamped.
struct Distribution {
  enum class Kind : uint8_t { uniform, normal, small_integers, wide_exponents, special_values, constant };

  Kind kind;
  double first = 0;
  double second = 0;

  /// In [low, high] after rounding to a floating dtype; whole numbers in [low, high) for an integer one.
  static Distribution uniform(double low = 0, double high = 1) { return {Kind::uniform, low, high}; }
  static Distribution normal(double mean = 0, double deviation = 1) {
    return {Kind::normal, mean, deviation};
  }
  /// Whole numbers from `low` to `high`, both included.
  static Distribution small_integers(double low = -2, double high = 2) {
    return {Kind::small_integers, low, high};
  }
  /// Either sign, with binary exponents spread evenly from `low` to `high`, within the dtype's normal range.
  static Distribution wide_exponents(double low = -1022, double high = 1023) {
    return {Kind::wide_exponents, low, high};
  }
  /// Normal values, of which `share` are NaN, infinite, zero, subnormal or the dtype's extremes.
  static Distribution special_values(double share = 0.25) { return {Kind::special_values, share}; }
  /// `value` everywhere, with no imaginary part.
  static Distribution constant(double value) { return {Kind::constant, value}; }
};

/// Fills a tensor. An element depends only on the dtype, distribution, seed and its row-major index, so
/// host and device give the same bits, whatever the strides. On a GPU the work is queued on `stream`.
void fill(const TensorView& tensor, const Distribution& distribution, uint64_t seed, Stream stream);

/// Fills an integer tensor with values of such a range. Offsets end at the limit and, unless a row has only
/// one, start at 0. It waits for `stream`.
void fill_indices(const TensorView& tensor, IndexRange::Kind kind, int64_t limit, uint64_t seed,
                  Stream stream);

}  // namespace opsmith
