#include "repeats.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "invocation.h"
#include "opsmith/prepared.h"

namespace opsmith::python {
namespace {

using Kind = Parameter::Kind;

/// All that a call's conversion and plan depend on.
class Signature {
 public:
  static constexpr int kHighestRank = 5;
  static constexpr int kSlotBits = 10;

  void add(uint64_t word) {
    words_[size_++] = word;
    hash_ = (hash_ + word) * 0x9e3779b97f4a7c15;
  }
  void add(const void* identity) { add(reinterpret_cast<uintptr_t>(identity)); }

  void add(const DLTensor& tensor, const void* address) {
    add(std::bit_cast<uint64_t>(tensor.device));
    add(uint64_t{std::bit_cast<uint32_t>(tensor.dtype)} << 32 | tensor.ndim << 8 |
        reinterpret_cast<uintptr_t>(address) % kMaxAlignment);
    for (int i = 0; i < tensor.ndim; ++i) {
      add(tensor.shape[i]);
      add(tensor.strides[i]);
    }
  }

  uint64_t slot() const { return hash_ >> (64 - kSlotBits); }
  bool operator==(const Signature& other) const {
    return std::equal(words_, words_ + size_, other.words_, other.words_ + other.size_);
  }

 private:
  uint64_t words_[(kMaxParameters + 2) * (3 + 2 * kHighestRank)];
  int size_ = 0;
  uint64_t hash_ = 0;
};

/// A quick look at a call's arguments.
struct Glance {
  /// False if the call can't be repeated.
  bool take(const Operator& op, const nb::args& args) {
    const int count = op.parameter_count();
    if (static_cast<int>(args.size()) != count + 1) return false;
    signature.add(&op);
    for (int i = 0; i <= count; ++i) {
      const nb::handle argument = PyTuple_GET_ITEM(args.ptr(), i);
      const Kind kind = i < count ? op.parameter(i).kind : Kind::choice;
      if (kind == Kind::output && (!argument.is_none() || std::exchange(output, i) >= 0)) return false;
      if (kind == Kind::precision && argument.is_none() && has_float32_)
        signature.add(framework->allows_tf32(op.parameter(i).torch_setting));
      signature.add(argument.type().ptr());
      if (argument.is_none()) continue;
      const bool taken = kind == Kind::input      ? take_tensor(i, argument)
                         : kind == Kind::prepared ? take_prepared(i, argument)
                                                  : take_option(argument);
      if (!taken) return false;
    }
    if (!framework) return false;
    context.stream = framework->stream(context.device);
    const Modes& mode = modes();
    const std::optional<uint64_t> epoch = Dispatcher::global().epoch_for_reuse(context);
    signature.add(epoch.value_or(0) << 3 | mode.tuning << 2 | mode.untuned << 1 |
                  (mode.deterministic || framework->wants_determinism()));
    return epoch.has_value();
  }

  Signature signature;
  const Framework* framework = nullptr;
  Context context;
  void* addresses[kMaxParameters] = {};
  const Prepared* prepared[kMaxParameters] = {};
  int output = -1;

 private:
  bool take_tensor(int index, nb::handle array) {
    DLTensor tensor;
    framework = Framework::find(array.type());
    if (!framework || !framework->peek(array, tensor) || tensor.ndim > Signature::kHighestRank) return false;
    addresses[index] = static_cast<char*>(tensor.data) + tensor.byte_offset;
    signature.add(tensor, addresses[index]);
    const bool cuda = tensor.device.device_type == kDLCUDA;
    context.device = cuda ? Device::cuda(tensor.device.device_id) : Device::cpu();
    has_float32_ = has_float32_ || (cuda && tensor.dtype.code == kDLFloat && tensor.dtype.bits == 32);
    return cuda || tensor.device.device_type == kDLCPU;
  }

  bool take_prepared(int index, nb::handle given) {
    if (!nb::isinstance<SharedPrepared>(given)) return false;
    prepared[index] = nb::cast<const SharedPrepared&>(given).prepared.get();
    signature.add(prepared[index]->fingerprint());
    signature.add(prepared[index]->device().is_cuda() ? 1 + prepared[index]->device().index : 0);
    return true;
  }

  /// These can't change, and a Repeat keeps them alive, so their addresses stand for their values.
  bool take_option(nb::handle option) {
    PyObject* object = option.ptr();
    signature.add(object);
    return PyUnicode_CheckExact(object) || PyLong_CheckExact(object) || PyFloat_CheckExact(object) ||
           PyBool_Check(object);
  }

  bool has_float32_ = false;
};

class Repeat : Call {
 public:
  Repeat(const Glance& glance, const Invocation& invocation, const nb::args& args)
      : Call(invocation.call()),
        signature(glance.signature),
        decision_(invocation.decide()),
        result_(glance.framework->order(decision_->problem.at(glance.output).tensor)),
        workspace_(
            glance.framework->order({DType::uint8, glance.context.device, {decision_->workspace_bytes}})) {
    set(glance.output, decision_->problem.at(glance.output));
    for (int i = 0; i <= op().parameter_count(); ++i) {
      if (i == op().parameter_count() || !(glance.addresses[i] || glance.prepared[i]))
        options_.emplace_back(args[i]);
    }
  }

  nb::object run(Glance& glance) {
    nb::object result = glance.framework->make(result_, glance.addresses[glance.output]);
    nb::object workspace;
    if (decision_->workspace_bytes > 0)
      workspace = glance.framework->make(workspace_, glance.context.workspace);
    for (int i = 0; i < op().parameter_count(); ++i) {
      values_[i].tensor.data = glance.addresses[i];
      values_[i].prepared = glance.prepared[i];
    }
    {
      const nb::gil_scoped_release unlocked;
      decision_->run_in_workspace(glance.context, *this);
    }
    return result;
  }

  const Signature signature;

 private:
  std::shared_ptr<const Decision> decision_;
  Framework::Order result_, workspace_;
  std::vector<nb::object> options_;
};

}  // namespace

nb::object run_repeatably(const Operator& op, const nb::args& args) {
  Glance glance;
  if (!glance.take(op, args)) return {};
  // Guarded by the GIL. One that is in use is out of its slot, since running it lets other threads in.
  static auto* const recent = new std::unique_ptr<Repeat>[1 << Signature::kSlotBits];
  std::unique_ptr<Repeat>& slot = recent[glance.signature.slot()];
  std::unique_ptr<Repeat> repeat = std::move(slot);
  if (!repeat || repeat->signature != glance.signature)
    repeat = std::make_unique<Repeat>(glance, Invocation(op, args, Gradients::ruled_out), args);
  nb::object result = repeat->run(glance);
  slot = std::move(repeat);
  return result;
}

}  // namespace opsmith::python
