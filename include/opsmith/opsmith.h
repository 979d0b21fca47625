// What a program that calls operators needs. Kernels include the lighter opsmith/kernel.h.
#pragma once

#include "opsmith/dispatcher.h"
#include "opsmith/random.h"
#include "opsmith/registry.h"
#include "opsmith/tensor.h"

namespace opsmith {

/// Queues an operator on the context's stream, and returns its outputs in the order declared. Those that
/// aren't among the arguments are allocated.
///
///     Tensor product = run(context, "matmul", {{"a", a}, {"b", b}})[0];
std::vector<Tensor> run(const Context& context, std::string_view op, ArgumentList arguments,
                        std::string_view kernel = {});

}  // namespace opsmith
