#include "opsmith/opsmith.h"

namespace opsmith {

std::vector<Tensor> run(const Context& context, std::string_view name, ArgumentList arguments,
                        std::string_view kernel) {
  const Operator& op = Registry::global().find(name);
  Call call(op, arguments);
  const std::shared_ptr<const Decision> decision = Dispatcher::global().decide(context, call, kernel);
  std::vector<Tensor> outputs;
  for (int i = 0; i < op.parameter_count(); ++i) {
    const bool is_made = decision->problem.at(i).kind == Value::Kind::tensor;
    if (op.parameter(i).kind != Parameter::Kind::output || !is_made) continue;
    if (call.at(i).kind == Value::Kind::tensor) {
      outputs.emplace_back(call.at(i).tensor, nullptr);
    } else {
      call.set(i, outputs.emplace_back(Tensor::empty(decision->problem.at(i).tensor, context.stream)));
    }
  }
  decision->run(context, call);
  return outputs;
}

}  // namespace opsmith
