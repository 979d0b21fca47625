// my_op(x, weight) = x @ weight.T in bfloat16, on the tensor cores of Ampere and later.
#include <opsmith/kernel.h>

#include <cute/tensor.hpp>

// CuTe and Opsmith both have a Layout and a Tensor, so each is used in a scope of its own.
namespace device {
using namespace cute;
using Element = bfloat16_t;
using Depth = _32;  // how much of K one step covers

/// Starts copying one step of a block's rows to shared memory, with zeros for what lies outside the matrix.
template <class Matrix, class Shared>
__device__ void start_loading(const Matrix& matrix, int block, int step, Shared shared) {
  // 32 × 4 threads, each with 8 elements (16 bytes) of a row.
  const Copy_Atom<SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint128_t>, Element> atom;
  const auto thread = make_tiled_copy(atom, Layout<Shape<_32, _4>, Stride<_4, _1>>{}, Layout<Shape<_1, _8>>{})
                          .get_slice(threadIdx.x);
  const auto mine = [&](const auto& whole) {  // (element, row, 1)
    return thread.partition_S(local_tile(whole, shape(shared), make_coord(block, step)));
  };
  const Tensor from = mine(matrix);
  const Tensor places = mine(make_identity_tensor(shape(matrix)));
  Tensor to = thread.partition_D(shared);
  CUTE_UNROLL
  for (int row = 0; row < size<1>(to); ++row) {
    copy(atom.with(elem_less(places(0, row, 0), shape(matrix))), from(_, row, 0), to(_, row, 0));
  }
}

/// Each block makes one kTile × kTile tile, and loads the next step while it multiplies this one.
template <int kTile>
__global__ __launch_bounds__(128) void product(const Element* x, const Element* weight, Element* out, int m,
                                               int n, int k) {
  const Tensor a = make_tensor(make_gmem_ptr(x), make_shape(m, k), make_stride(int64_t{k}, _1{}));
  const Tensor b = make_tensor(make_gmem_ptr(weight), make_shape(n, k), make_stride(int64_t{k}, _1{}));
  const int block_m = blockIdx.x % ceil_div(m, kTile), block_n = blockIdx.x / ceil_div(m, kTile);

  // (row, depth, buffer). Rows are 40 elements apart, which spreads them over the banks.
  using Buffers = Layout<Shape<Int<kTile>, Depth, _2>, Stride<_40, _1, Int<kTile * 40>>>;
  __shared__ ArrayEngine<Element, cosize_v<Buffers>> a_memory, b_memory;
  Tensor a_shared = make_tensor(make_smem_ptr(a_memory.begin()), Buffers{});
  Tensor b_shared = make_tensor(make_smem_ptr(b_memory.begin()), Buffers{});
  const auto start_step = [&](int step) {
    start_loading(a, block_m, step, a_shared(_, _, step % 2));
    start_loading(b, block_n, step, b_shared(_, _, step % 2));
    cp_async_fence();
  };

  // 2 × 2 warps, each issuing 16 × 8 × 16 products that sum in float32.
  const auto mma = make_tiled_mma(SM80_16x8x16_F32BF16BF16F32_TN{}, Layout<Shape<_2, _2>>{});
  const auto thread = mma.get_slice(threadIdx.x);
  using TileShape = Shape<Int<kTile>, Int<kTile>>;
  Tensor sums = partition_fragment_C(mma, TileShape{});
  clear(sums);

  start_step(0);
  for (int step = 0, steps = ceil_div(k, Depth{}); step < steps; ++step) {
    cp_async_wait<0>();
    __syncthreads();  // this step has arrived, and everyone has finished with the other buffer
    if (step + 1 < steps) start_step(step + 1);
    gemm(mma, thread.partition_A(a_shared(_, _, step % 2)), thread.partition_B(b_shared(_, _, step % 2)),
         sums);
  }

  const Tensor places = thread.partition_C(make_identity_tensor(TileShape{}));
  CUTE_UNROLL
  for (int i = 0; i < size(sums); ++i) {
    const int row = block_m * kTile + get<0>(places(i)), column = block_n * kTile + get<1>(places(i));
    if (row < m && column < n) out[int64_t{row} * n + column] = Element(sums(i));
  }
}
}  // namespace device

using namespace opsmith;

Result describe(const Problem& problem) {
  const Layout &x = problem["x"], &weight = problem["weight"];
  expect(x.rank() == 2 && weight.rank() == 2 && x.shape[1] == weight.shape[1], "x has shape ", x.shape,
         " and weight has shape ", weight.shape, ", but they must be [M, K] and [N, K]");
  expect<WrongType>(weight.dtype == x.dtype, "weight has dtype ", weight.dtype, ", but x has ", x.dtype);
  const Layout out(x.dtype, x.device, {x.shape[0], weight.shape[0]});
  return {.outputs = {out}, .flops = 2.0 * out.numel() * x.shape[1]};
}
const Operator op("my_op", {input("x"), input("weight")}, describe);

struct Product : Plan {
  static void offer(const Problem& problem, Offers& offers) {
    const Layout& x = problem["x"];
    require(x.dtype == DType::bfloat16, "it takes bfloat16, not ", x.dtype);
    require(x.shape[1] % 8 == 0, "K is ", x.shape[1], ", which is not a multiple of 8");
    for (const char* name : {"x", "weight", "out"}) {
      const Layout& matrix = problem[name];
      require(matrix.contiguous() && matrix.alignment >= 16, name,
              " isn't contiguous and aligned to 16 bytes");
      require(matrix.shape[0] < 1 << 30 && matrix.shape[1] < 1 << 30, name, " is too large: ", matrix.shape);
    }
    for (int tile : {128, 64}) offers.add({{"tile", tile}});  // the first runs until tuned
  }

  Product(const Problem&, Planner& planner) : tile(planner.config()["tile"]) { planner.uses_tensor_cores(); }

  void run(const Context& context, const Call& call) const override {
    using device::Element;
    const int m = call["out"].shape[0], n = call["out"].shape[1], k = call["x"].shape[1];
    const auto product = tile == 128 ? device::product<128> : device::product<64>;
    product<<<ceil_div(m, tile) * ceil_div(n, tile), 128, 0, context.stream>>>(
        call["x"].as<Element>(), call["weight"].as<Element>(), call["out"].as<Element>(), m, n, k);
  }

  int tile;
};
const KernelOf<Product> kernel({.name = "cute", .operators = "my_op"});
