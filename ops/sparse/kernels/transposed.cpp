// A product with a sparse matrix's transpose: it gathers the values into the transposed pattern's order, and
// runs whichever kernel the plain product has for that pattern.
#include "opsmith/kernel.h"
#include "opsmith/sparse/matrix.h"

namespace opsmith::sparse {
namespace {

/// The plain operator, and what it and the transposed one both call the matrix and its values.
struct Names {
  const char* product;
  const char* matrix;
  const char* values;
};

class Transposed : public Plan {
 public:
  Transposed(const Problem& problem, Planner& planner)
      : names_(*static_cast<const Names*>(planner.kernel().info.state)),
        values_(problem[names_.values].dtype, problem.device(), problem[names_.values].shape),
        memory_(planner.reserve(values_.bytes())),
        product_(
            planner.child(names_.product, {{names_.matrix, *transpose(planner.context(), problem).pattern},
                                           {names_.values, values_},
                                           {"x", problem["x"]},
                                           {"out", problem["out"]}})) {
    planner.note("the values are gathered into the transposed pattern's order at each call");
  }

  void prepare(const Context& context, const Call& call) const override { transpose(context, call); }

  void run(const Context& context, const Call& call) const override {
    const auto& [pattern, order] = transpose(context, call);
    const TensorView values(values_, context.scratch(memory_));
    gather(context, call[names_.values], order, values);
    product_.run(
        context,
        {{names_.matrix, *pattern}, {names_.values, values}, {"x", call["x"]}, {"out", call["out"]}});
  }

 private:
  const Reordered& transpose(const Context& context, const Arguments& arguments) const {
    return arguments.prepared<Pattern>(names_.matrix).transposed(context);
  }

  const Names& names_;
  Layout values_;
  Scratch memory_;
  Child product_;
};

constexpr Names kProduct{"spmm", "A", "A_values"};
constexpr Names kLayer{"sparse_linear", "W", "W_values"};

const KernelOf<Transposed> product_on_gpu({.name = "cuda.gather",
                                           .operators = "_spmm_transposed",
                                           .state = &kProduct});
const KernelOf<Transposed> product_on_cpu(
    {.name = "cpu.gather", .operators = "_spmm_transposed", .device = DeviceKind::cpu, .state = &kProduct});
const KernelOf<Transposed> layer_on_gpu({.name = "cuda.gather",
                                         .operators = "_sparse_linear_transposed",
                                         .state = &kLayer});
const KernelOf<Transposed> layer_on_cpu({.name = "cpu.gather",
                                         .operators = "_sparse_linear_transposed",
                                         .device = DeviceKind::cpu,
                                         .state = &kLayer});

}  // namespace
}  // namespace opsmith::sparse
