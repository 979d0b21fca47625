#pragma once

#include "opsmith/cuda/row_store.cuh"

namespace opsmith::sparse {

/// Applies the epilogue to the same four columns of many rows. Unlike RowStore, it loads the bias only once.
class ColumnStore {
 public:
  using Acc = device::RowStore<4>::Acc;

  __device__ ColumnStore(const GemmCall& call, const device::RowStore<4>& store, int64_t column)
      : call_(call),
        store_(store),
        column_(column),
        fast_(store.vectors() && column < call.n && call.addend.row_stride == 0 && !call.residual.data &&
              (call.activation == Activation::none || call.activation == Activation::relu ||
               call.out.dtype != DType::float32)) {
    if (!fast_ || !call.addend.data) return;
    device::with_element(call.addend, {}, 0, column, [&](const auto* first) {
#pragma unroll
      for (int i = 0; i < 4; ++i) bias_.values[i] = static_cast<float>(first[i * call.addend.column_stride]);
    });
  }

  __device__ void operator()(int64_t row, Acc acc) const {
    if (!fast_ || row >= call_.m) return store_(call_, {}, row, column_, acc);
#pragma unroll
    for (int i = 0; i < 4; ++i) acc.values[i] += bias_.values[i];
    device::activate_registers<4>(call_.activation, acc.values);
    device::RowStore<4>::store_vector(call_.out, {}, row, column_, acc);
  }

 private:
  const GemmCall& call_;
  const device::RowStore<4>& store_;
  int64_t column_;
  bool fast_;
  Acc bias_{};
};

}  // namespace opsmith::sparse
