#pragma once

#include "opsmith/view.h"

namespace opsmith {

/// The bytes from a tensor's lowest address to just past its highest, relative to its first element.
struct Span {
  int64_t begin = 0;
  int64_t end = 0;
  int64_t bytes() const { return end - begin; }
};
Span span_of(const Layout& layout);

/// Whether two indices may name one element. Only exotic, interleaved strides are misjudged, as overlapping.
bool overlaps_itself(const Layout& layout);

/// Whether the tensors share a byte. Interleaved slices of one buffer don't. If a bounded search can't
/// tell, the answer is yes.
bool overlap(const TensorView& a, const TensorView& b);

bool same_elements(const TensorView& a, const TensorView& b);

}  // namespace opsmith
