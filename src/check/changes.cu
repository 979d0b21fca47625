// Which of a storage's elements have changed: a tensor's own, or those around and between them.
#include <cstring>

#include "check/passes.h"
#include "check/reduce.cuh"

namespace opsmith::check {
namespace {

/// Goes over the storage and then, if the tensor has gaps, over the tensor. What only the first finds is
/// stray.
template <class Bits>
struct ChangePass {
  static constexpr int kMaxima = 2;
  static constexpr int kFigures = sizeof(ChangeFigures) / sizeof(double);
  const Bits *now, *then;
  Placement placement;
  int64_t end;      ///< of the tensor
  int64_t skipped;  ///< how many elements from its start are left out
  bool dense;

  OPSMITH_HOST_DEVICE void operator()(int64_t index, double (&figures)[kFigures]) const {
    auto& [before, past, changed, own] = figures;
    int64_t place = index < placement.start ? index : index + skipped;
    if (place >= placement.length) {
      int64_t rest = place - placement.length;
      place = placement.start;
      for (int i = placement.shape.size() - 1; i >= 0; --i) {
        place += rest % placement.shape[i] * placement.strides[i];
        rest /= placement.shape[i];
      }
      own += now[place] != then[place];
    } else if (now[place] != then[place]) {
      before = fmax(before, static_cast<double>(placement.start - place));
      past = fmax(past, static_cast<double>(place - end + 1));
      changed += 1;
      own += dense && place >= placement.start && place < end;
    }
  }
};

struct Bits128 {
  uint64_t low, high;
  OPSMITH_HOST_DEVICE bool operator!=(const Bits128& other) const {
    return low != other.low || high != other.high;
  }
};

template <class Bits>
void measure_as(const Context& context, const void* now, const void* then, Placement placement, bool writable,
                ChangeFigures* figures) {
  int64_t span = 1;
  for (int i = 0; i < placement.shape.size(); ++i) {
    if (placement.strides[i] == 0) placement.shape[i] = std::min<int64_t>(placement.shape[i], 1);
    span += (placement.shape[i] - 1) * placement.strides[i];
  }
  const int64_t count = placement.shape.product();
  if (count == 0) span = 0;
  expect(placement.start + span <= placement.length, "a tensor reaches past its storage");
  const bool dense = count == span;
  const ChangePass<Bits> pass{static_cast<const Bits*>(now), static_cast<const Bits*>(then), placement,
                              placement.start + span,        dense && writable ? span : 0,   dense};
  reduce(context, pass, placement.length - pass.skipped + (dense ? 0 : count), &figures->before);
}

}  // namespace

void measure_changes(const Context& context, const void* now, const void* then, const Placement& placement,
                     bool writable, ChangeFigures* figures) {
  const int64_t bytes = placement.length * placement.element_bytes;
  if (bytes == 0 || (!context.device.is_cuda() && std::memcmp(now, then, bytes) == 0)) return;
  // clang-format off
  switch (placement.element_bytes) {
    case 1:  return measure_as<uint8_t>(context, now, then, placement, writable, figures);
    case 2:  return measure_as<uint16_t>(context, now, then, placement, writable, figures);
    case 4:  return measure_as<uint32_t>(context, now, then, placement, writable, figures);
    case 8:  return measure_as<uint64_t>(context, now, then, placement, writable, figures);
    case 16: return measure_as<Bits128>(context, now, then, placement, writable, figures);
    default: throw WrongType("elements of ", placement.element_bytes, " bytes can't be compared");
  }
  // clang-format on
}

}  // namespace opsmith::check
