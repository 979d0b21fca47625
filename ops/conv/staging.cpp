#include "staging.h"

namespace opsmith::conv {
namespace {

/// The parameter's name marks an operand that stays where it is, and this one a copy.
constexpr const char* kCopy = "a copy";

bool leaves_work(const Convolution& outer, const Convolution& inner) {
  return (outer.bias && !inner.bias) || (outer.affine && !inner.affine) ||
         (outer.residual && !inner.residual) || outer.activation != inner.activation;
}

}  // namespace

Staged::Staged(const Operand& given, const Layout& copy, bool is_result, Planner& planner)
    : argument_(given.argument),
      is_result_(is_result),
      scratch_(planner.reserve(copy.bytes())),
      copy_(is_result ? StridedCopy(copy, given) : StridedCopy(given, copy)) {
  planner.note(argument_,
               is_result ? " is written to the workspace first" : " is copied into another layout");
}

void* Staged::open(const Context& context, const Call& call) const {
  void* given = call[argument_].data;
  if (!is_copy()) return given;
  if (!is_result_) copy_.run(context, given, context.scratch(scratch_));
  return context.scratch(scratch_);
}

void Staged::close(const Context& context, const Call& call) const {
  if (is_copy() && is_result_) copy_.run(context, context.scratch(scratch_), call[argument_].data);
}

Convolution Needs::inner(const Convolution& conv, const Problem& problem) const {
  Convolution inner = conv;
  if (fuses == Fuses::nothing) inner.bias = inner.affine = {};
  const bool residual_fits =
      !conv.residual || (conv.residual.is_packed(y) && conv.residual.alignment >= alignment);
  if (fuses == Fuses::nothing || (fuses == Fuses::with_packed_residual && !residual_fits)) {
    inner.residual = {};
    const bool fuses_activation = fuses != Fuses::nothing && conv.activation == Activation::relu;
    if (!fuses_activation) inner.activation = Activation::none;
    // Scaled sums could overflow the result's dtype on their way to the pass, where the result wouldn't.
    if (inner.activation != conv.activation) inner.affine = {};
  }
  const auto meet = [&](Operand& operand, Format format, bool must_copy) {
    const bool fits =
        format == Format::either || (operand.is_packed(format) && operand.alignment >= alignment);
    if (fits && !must_copy) return;
    operand = operand.packed(format);
    operand.argument = kCopy;
  };
  meet(inner.x, x, false);
  meet(inner.weight, weight, false);
  // The kernel must not overwrite a residual that is yet to be added.
  meet(inner.y, y, problem.is_output_too("residual"));
  return inner;
}

Cost Needs::with_passes(Cost cost, const Convolution& conv, const Problem& problem) const {
  const Convolution staged = inner(conv, problem);
  for (const Operand* operand : {&staged.x, &staged.weight, &staged.y}) {
    if (operand->argument == kCopy || (operand == &staged.y && leaves_work(conv, staged)))
      cost.add_pass(2.0 * static_cast<double>(operand->bytes()));
  }
  return cost;
}

StagedPlan::StagedPlan(const Problem& problem, Planner& planner, const Needs& needs)
    : outer_(problem), inner_(needs.inner(outer_, problem)), has_pass_(leaves_work(outer_, inner_)) {
  const auto stage = [&](const Operand& given, const Operand& used) {
    return used.argument == kCopy ? Staged(given, used, &given == &outer_.result(), planner) : Staged(given);
  };
  x_ = stage(outer_.x, inner_.x);
  weight_ = stage(outer_.weight, inner_.weight);
  y_ = stage(outer_.y, inner_.y);
  if (has_pass_) {
    // A fused ReLU is applied again, which changes nothing.
    epilogue_ = Epilogue(outer_, inner_.y, !inner_.bias && !inner_.affine);
    planner.note("one more pass finishes the epilogue");
  }
}

void StagedPlan::run(const Context& context, const Call& call) const {
  const Addresses addresses{x_.open(context, call), weight_.open(context, call), y_.open(context, call),
                            inner_.bias.data(call), inner_.affine.data(call),    inner_.residual.data(call)};
  launch(context, addresses);
  if (has_pass_) return epilogue_.run(context, call, addresses.y);
  for (const Staged* tensor : {&x_, &weight_, &y_}) tensor->close(context, call);
}

}  // namespace opsmith::conv
