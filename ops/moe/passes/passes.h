// The steps around a layer's two products, on the host or a GPU.
#pragma once

#include "../layer.h"
#include "opsmith/plan.h"

namespace opsmith::moe {

/// The slots in the order of their experts, and otherwise in their own. Those that name no expert come last.
struct Routing {
  int32_t* ends;    ///< of each expert's rows
  int32_t* tokens;  ///< for each sorted row
  int32_t* rows;    ///< for each slot, or -1 if it names no expert
};

/// A counting sort.
class SortPass {
 public:
  SortPass(const Sizes& sizes, Planner& planner);
  Routing run(const Context& context, const TensorView& ids) const;

 private:
  int experts_, slots_, top_;
  int chunk_;  ///< the slots of one CTA
  Scratch ends_, tokens_, rows_, counts_;
};

/// out[row] = x[tokens[row]]
void gather(const Context& context, const TensorView& x, const int32_t* tokens, const TensorView& out);
/// out = activation(gate) · up, for the two halves of each row of `sums`.
void gate(const Context& context, const TensorView& sums, Activation activation, const TensorView& out);
/// out[token] = Σ weights[token, j] · y[rows[token, j]], in the order of j.
void combine(const Context& context, const TensorView& y, const int32_t* rows, const TensorView& weights,
             const TensorView& out);

}  // namespace opsmith::moe
