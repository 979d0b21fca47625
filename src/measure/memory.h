// Passes over whole tensors, on whichever device holds them.
#pragma once

#include "opsmith/context.h"

namespace opsmith::measure {

/// Sets every byte from a tensor's lowest address to its highest.
void set_bytes(const TensorView& tensor, uint8_t byte, Stream stream);
/// Reads a dense GPU tensor of zeros, which evicts the cache's contents and leaves nothing to write back.
void read_through_cache(const TensorView& zeros, Stream stream);

/// The root mean square of the finite elements. It waits for the stream.
double root_mean_square(const TensorView& tensor, Stream stream);

/// An element may be `relative * |wanted| + absolute` away. Integers must be equal.
struct Tolerance {
  double relative = 0;
  double absolute = 0;
};
/// How many elements differ between two tensors of one layout; each part of a complex number counts. NaN
/// matches only NaN. It waits for the stream.
int64_t count_mismatches(const TensorView& got, const TensorView& wanted, Tolerance tolerance, Stream stream);
/// Whether two tensors of one layout hold the same bytes, gaps included. It waits for the stream.
bool same_bytes(const TensorView& a, const TensorView& b, Stream stream);

}  // namespace opsmith::measure
