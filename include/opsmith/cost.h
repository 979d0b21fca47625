// One model of the GPU, which turns what a plan asks of it into a time.
#pragma once

namespace opsmith {

/// What a plan asks of the GPU. Clocks and cached bytes are those of the busiest SM.
struct Cost {
  static constexpr int kTerms = 11;
  struct Terms {
    double seconds[kTerms];
  };

  /// It names the factors that were fitted to measurements of such plans. Without any, each is 1.
  const char* model = "";

  // These add up.
  double passes = 0;         ///< launches besides the main one
  double pass_bytes = 0;     ///< what those read and write
  double trips = 0;          ///< waits for memory that follow one another
  double serial_clocks = 0;  ///< work that nothing overlaps

  // These overlap, so the slowest counts most.
  double bytes = 0;         ///< to and from the GPU's memory
  double cached_bytes = 0;  ///< from L2
  double math_clocks = 0;   ///< of the tensor cores or the FMA units
  double issue_clocks = 0;
  double shared_clocks = 0;
  double latency_clocks = 0;  ///< of all the waves of blocks, if each block had the SM to itself

  /// Counts one more launch, unless it would move nothing.
  Cost& add_pass(double moved_bytes) {
    passes += moved_bytes > 0;
    pass_bytes += moved_bytes;
    return *this;
  }

  /// The time of the launch, and then of each member alone, before any factor.
  Terms terms() const;
  double seconds() const;
};

}  // namespace opsmith
