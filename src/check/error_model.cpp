#include "check/error_model.h"

#include <algorithm>
#include <cmath>

namespace opsmith::check {
namespace {

constexpr double kFloatUnit = 0x1p-24;
constexpr double kTf32Product = 0x1p-9;  // Both factors may be cut to 11 bits.
constexpr double kReordering = 256;      // Summing in another order may cost this many roundings.

/// Integers count as float32.
double unit_roundoff(DType dtype) {
  if (dtype == DType::float64 || dtype == DType::complex128) return 0x1p-53;
  if (dtype == DType::float16) return 0x1p-11;
  if (dtype == DType::bfloat16) return 0x1p-8;
  if (is_fp8(dtype)) return dtype == DType::float8_e4m3fn ? 0x1p-4 : 0x1p-3;
  return kFloatUnit;
}

}  // namespace

Summation summation(DType dtype, Precision precision, bool on_gpu, double terms) {
  // Rounding to nearest errs in either direction, so errors grow as the root of their number.
  const double root = std::sqrt(terms);
  const double unit = unit_roundoff(dtype);
  // In float64, the reference errs as much as the kernel may.
  if (unit < kFloatUnit) return {(16 + 3 * root) * 2 * unit, (2 + root / 2) * 2 * unit, 1 / unit};
  const double step = (is_complex(dtype) ? 2 : 1) * kFloatUnit;
  Summation sum{(16 + 3 * root) * step, (2 + root / 2) * step, 1 / kFloatUnit};
  const auto add = [&](double worst, double typical) { sum.worst += worst, sum.typical += typical; };
  const bool narrow = unit > kFloatUnit;
  const bool lowered = precision != Precision::highest;
  // Tensor cores truncate, so their errors add up.
  if (on_gpu && (narrow || lowered)) add(terms / 4 * kFloatUnit, terms / 8 * kFloatUnit);
  if (on_gpu && is_fp8(dtype)) {  // The accumulator has 14 bits, and is promoted every 128 terms.
    add((4 + std::min(terms, 128.0)) * 0x1p-14, 0x1p-11);
    sum.exact_up_to = 0x1p12;
  }
  if (lowered && !narrow) add(kTf32Product, kTf32Product);
  if (precision == Precision::fp16) {
    add((4 + root) * 0x1p-11, (2 + root / 2) * 0x1p-11);
    sum.exact_up_to = 0x1p11;
  }
  return sum;
}

double normwise_tolerance(double unit, Precision precision, double torch_error) {
  const double rounding = 2 * unit * (unit > kFloatUnit ? 2 : kReordering);  // Narrow types sum in float32.
  const double lowered = precision == Precision::fp16   ? 3e-2
                         : precision == Precision::tf32 ? kTf32Product
                                                        : 0;
  return std::max({rounding, lowered, std::isfinite(torch_error) ? 4 * torch_error : 0});
}

// It allows a few roundings in the coarsest type that takes part, and the error of summing in another order.
double agreement_tolerance(const Problem& problem, const Layout& out, double depth) {
  double coarsest = unit_roundoff(out.dtype);
  double summed_in = std::min(coarsest, kFloatUnit);
  double terms = depth;
  for (int i = 0; i < problem.op().parameter_count(); ++i) {
    const Value& value = problem.at(i);
    if (problem.op().parameter(i).kind != Parameter::Kind::input || value.kind != Value::Kind::tensor)
      continue;
    const Layout& in = value.tensor;
    // An operator needn't state its FLOPs, so any of its dimensions may be summed over.
    terms = std::max(
        terms, static_cast<double>(in.numel()) / static_cast<double>(std::max<int64_t>(out.numel(), 1)));
    for (const int64_t size : in.shape) terms = std::max(terms, static_cast<double>(size));
    if (!is_floating(in.dtype) && !is_complex(in.dtype)) continue;
    const double unit = unit_roundoff(in.dtype);
    // Nothing is rounded to fp8 on the way, but its tensor cores keep few bits of a sum.
    coarsest = std::max(coarsest, is_fp8(in.dtype) ? 0x1p-7 : unit);
    summed_in = std::max(summed_in, std::min(unit, kFloatUnit));
    if (problem.precision() != Precision::highest && unit == kFloatUnit)
      coarsest = std::max(coarsest, kTf32Product);
    if (problem.precision() == Precision::fp16 && in.dtype == DType::float16)
      coarsest = std::max(coarsest, 0x1p-13 * std::sqrt(depth));
  }
  return 4 * coarsest + summed_in * (kReordering + 32 * std::sqrt(terms));
}

}  // namespace opsmith::check
