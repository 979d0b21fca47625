#include "call.h"

#include <cmath>

namespace opsmith::attention {
namespace {

const Value& value_of(const Arguments& arguments, const char* name) {
  return arguments.at(arguments.op().index_of(name));
}

Heads heads_of(const Arguments& arguments, const char* name) {
  if (!arguments.has(name)) return {};
  const TensorView& x = value_of(arguments, name).tensor;
  return {x.data, x.strides};
}

}  // namespace

Attention::Attention(const Arguments& arguments)
    : q(heads_of(arguments, "q")),
      k(heads_of(arguments, "k")),
      v(heads_of(arguments, "v")),
      out(heads_of(arguments, arguments.has("result") ? "result" : "out")),
      lse(heads_of(arguments, "lse")),
      has_lengths(arguments.has("lengths")) {
  const Layout &of_q = value_of(arguments, "q").tensor, &of_v = value_of(arguments, "v").tensor;
  dtype = of_q.dtype;
  batches = of_q.shape[0], heads = of_q.shape[1], head_dim = of_q.shape[3], value_dim = of_v.shape[3];
  queries = static_cast<int>(of_q.shape[2]), keys = static_cast<int>(of_v.shape[2]);
  group = static_cast<int>(heads / std::max<int64_t>(of_v.shape[1], 1));
  scale = arguments.has("scale") ? arguments.real("scale")
                                 : 1 / std::sqrt(static_cast<double>(std::max<int64_t>(head_dim, 1)));
  if (arguments.has("window")) {
    const auto reach = [&](int side) {
      const int64_t given = arguments.integers("window")[side];
      return given < 0 || given > kLongest ? kLongest : static_cast<int>(given);
    };
    left = reach(0), right = reach(1);
  }
  if (arguments.flag("causal")) right = 0;
  if (has_lengths) {
    const TensorView& given = value_of(arguments, "lengths").tensor;
    lengths = given.as<int32_t>(), lengths_stride = given.strides[0];
  }
  const Value& given = value_of(arguments, "mask");
  if (given.kind == Value::Kind::prepared) pattern = &arguments.prepared<sparse::Pattern>("mask");
  if (given.kind == Value::Kind::tensor) {
    has_mask = true, mask_dtype = given.tensor.dtype;
    mask = {given.tensor.data, given.tensor.broadcast_strides({batches, heads, queries, keys})};
  }
}

Attention Attention::with_packed_heads() const {
  if (queries != 1 || group <= 1 || pattern) return *this;
  Attention packed = *this;
  for (Heads* x : {&packed.q, &packed.out, &packed.lse, &packed.mask})
    x->row_stride = x->head_stride, x->head_stride *= group;
  packed.heads /= group, packed.queries = group, packed.group = 1, packed.slope = 0;
  return packed;
}

Gradients::Gradients(const Call& call)
    : out(heads_of(call, "grad")),
      q(heads_of(call, "grad_q")),
      k(heads_of(call, "grad_k")),
      v(heads_of(call, "grad_v")),
      lse(heads_of(call, "grad_lse")) {}

}  // namespace opsmith::attention
