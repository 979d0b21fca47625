// Moving elements without looking at them: values into another order, and dense operands into rows.
#include "opsmith/cuda/for_each.h"
#include "passes.h"

namespace opsmith::sparse {
namespace {

constexpr int kTile = 32;
constexpr int kTileRowsAtOnce = 8;

template <class Function>
void visit_bits(DType dtype, Function&& function) {
  if (size_of(dtype) == 2) return function(std::type_identity<uint16_t>{});
  if (size_of(dtype) == 4) return function(std::type_identity<uint32_t>{});
  expect<WrongType>(size_of(dtype) == 8, "a sparse matrix can't hold values of dtype ", dtype);
  function(std::type_identity<uint64_t>{});
}

struct GatherJob {
  Dense from;
  const int32_t* order;
  void* to;
  int64_t elements;

  template <class Bits>
  OPSMITH_HOST_DEVICE void compute(int64_t i) const {
    static_cast<Bits*>(to)[i] = from.at<Bits>(order[i], 0);
  }
};

/// Through a shared tile, so that a column-major operand is both read and written in runs.
template <class Bits>
__global__ void __launch_bounds__(kTile* kTileRowsAtOnce)
    copy_to_rows(Dense from, Bits* to, int64_t rows, int64_t width) {
  __shared__ Bits tile[kTile][kTile + 1];
  const int64_t across = ceil_div(width, kTile);
  const int64_t top = blockIdx.x / across * kTile;
  const int64_t left = blockIdx.x % across * kTile;
  const int lane = threadIdx.x % kTile;
  device::pdl_wait();
  for (int i = threadIdx.x / kTile; i < kTile; i += kTileRowsAtOnce) {
    if (top + lane < rows && left + i < width) tile[lane][i] = from.at<Bits>(top + lane, left + i);
  }
  __syncthreads();
  for (int i = threadIdx.x / kTile; i < kTile; i += kTileRowsAtOnce) {
    if (top + i < rows && left + lane < width) to[(top + i) * width + left + lane] = tile[i][lane];
  }
}

}  // namespace

void gather(const Context& context, const TensorView& from, const TensorView& order, const TensorView& to) {
  expect(from.shape == order.shape, "values has shape ", from.shape, ", but there are ", order.numel(),
         " entries");
  expect(from.device == order.device, "values is on ", from.device, ", but the indices are on ",
         order.device);
  const GatherJob job{{from.data, from.strides[0]}, order.as<int32_t>(), to.data, order.numel()};
  visit_bits(from.dtype,
             [&]<class Bits>(std::type_identity<Bits>) { device::for_each_element<Bits>(context, job); });
}

bool has_vector_rows(const Layout& layout, bool transposed) {
  const int pack = 16 / size_of(layout.dtype);
  return layout.alignment == 16 && layout.strides[!transposed] == 1 &&
         layout.shape[!transposed] % pack == 0 && layout.strides[transposed] % pack == 0;
}

DenseRows::DenseRows(const Layout& layout, bool transposed, const char* name, Planner& planner)
    : rows_(layout.shape[transposed]), width_(layout.shape[!transposed]), dtype_(layout.dtype) {
  const int64_t most = INT32_MAX / size_of(dtype_);
  require(width_ <= most, "rows of ", width_, " elements are too long");
  const int64_t stride = layout.strides[transposed];
  if ((width_ <= 1 || layout.strides[!transposed] == 1) && stride >= 0 && stride <= most) {
    vectors_ = has_vector_rows(layout, transposed);
    return;
  }
  vectors_ = width_ * size_of(dtype_) % 16 == 0;
  copy_ = planner.reserve(layout.bytes());
  planner.note(name, " is copied so that the elements of each ", transposed ? "column" : "row",
               " are adjacent");
}

Dense DenseRows::stage(const Context& context, const Dense& rows) const {
  if (copy_.bytes == 0) return rows;
  const device::Grid grid{ceil_div(rows_, kTile) * ceil_div(width_, kTile), kTile * kTileRowsAtOnce};
  visit_bits(dtype_, [&]<class Bits>(std::type_identity<Bits>) {
    device::launch(context, grid, copy_to_rows<Bits>, rows, context.scratch<Bits>(copy_), rows_, width_);
  });
  return {context.scratch(copy_), width_, 1};
}

}  // namespace opsmith::sparse
