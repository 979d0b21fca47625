#pragma once

#include <vector>

#include "framework.h"
#include "opsmith/problem.h"

namespace opsmith::python {

/// Python's hold on a prepared argument.
struct SharedPrepared {
  std::shared_ptr<const Prepared> prepared;
};

/// The arrays of one call. The first one added leads: it gives the device, the stream and the result's type.
class Operands {
 public:
  explicit Operands(const char* op) : op_(op) {}

  /// Errors name the operator and the argument.
  TensorView add(nb::handle array, const char* name, bool will_write,
                 Gradients gradients = Gradients::refuse);
  /// For a call with no arrays: Opsmith's own tensors lead.
  void lead_by_default(Device device);

  const Framework& framework() const { return *framework_; }
  const Context& context() const { return context_; }

  /// Call once the work is queued. It keeps alive, until that work ends, the arrays whose owners don't know
  /// of it, and tells owners what was written.
  void finish();

 private:
  struct Written {
    const Framework* framework;
    nb::handle array;
  };

  const char* op_;
  const Framework* framework_ = nullptr;
  Context context_;
  std::vector<nb::object> temporaries_;
  std::vector<nb::object> unordered_;
  std::vector<Written> written_;
};

/// Waits for all such work, and lets its arrays go.
void release_operands();

}  // namespace opsmith::python
