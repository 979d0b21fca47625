// my_op(x, weight) = x @ weight.T in bfloat16, on the tensor cores of Ampere and later.
#include <opsmith/kernel.h>

// cute/tensor.hpp has all of CuTe, with TiledMMA and TiledCopy, but this much compiles far sooner.
#include <cute/tensor_impl.hpp>
// These two rely on it.
#include <cute/arch/copy_sm80.hpp>
#include <cute/atom/mma_traits_sm80.hpp>

// CuTe and Opsmith both have a Layout and a Tensor, so each is used in a scope of its own.
namespace device {
using namespace cute;
using Element = bfloat16_t;
using Instruction = SM80_16x8x16_F32BF16BF16F32_TN;
using Mma = MMA_Traits<Instruction>;
using Depth = _32;  // how much of K one step covers
using Pitch = _40;  // the distance between rows in shared memory, which spreads them over the banks

/// Starts copying kRows rows of one step to shared memory, with zeros for what lies outside the matrix.
template <int kRows, class Matrix, class Shared>
__device__ void start_loading(const Matrix& matrix, int block, int step, Shared shared) {
  const int depth = threadIdx.x % 4 * 8;  // 32 × 4 threads, each with 8 elements (16 bytes) of a row
  CUTE_UNROLL
  for (int first = 0; first < kRows; first += 32) {
    const int row = first + threadIdx.x / 4, i = block * kRows + row, j = step * Depth{} + depth;
    SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint128_t>::copy(
        reinterpret_cast<const uint128_t&>(matrix(i, j)),
        reinterpret_cast<uint128_t&>(shared(row, depth, step % 2)),
        i < size<0>(matrix) && j < size<1>(matrix));
  }
}

/// This lane's share of a matrix that is cut into the instruction's pieces: (value, piece row, piece column).
/// `Owners` maps (lane, value) to a place in a piece.
template <class Piece, class Owners, class Matrix>
__device__ auto share_of(const Matrix& matrix) {
  const Tensor pieces = zipped_divide(matrix, Piece{}).compose(Owners{}, _);
  return pieces(make_coord(threadIdx.x % 32, _), make_coord(_, _));
}

/// One warp adds a @ b.T to its sums. Both are kRows × Depth, in shared memory.
template <int kRows, class Sums>
__device__ void multiply(const Element* a, const Element* b, Sums& sums) {
  using Rows = Layout<Shape<Int<kRows>, Depth>, Stride<Pitch, _1>>;
  const Tensor a_mine = share_of<Shape<_16, _16>, Mma::ALayout>(make_tensor(a, Rows{}));
  const Tensor b_mine = share_of<Shape<_8, _16>, Mma::BLayout>(make_tensor(b, Rows{}));
  const auto pair = [](const Element& first) {
    return reinterpret_cast<const uint32_t&>(first);
  };  // a register
  CUTE_UNROLL
  for (int d = 0; d < size<2>(a_mine); ++d) {
    CUTE_UNROLL
    for (int i = 0; i < size<1>(a_mine); ++i) {
      CUTE_UNROLL
      for (int j = 0; j < size<1>(b_mine); ++j) {
        float* c = &sums(0, i, j);
        Instruction::fma(c[0], c[1], c[2], c[3],  //
                         pair(a_mine(0, i, d)), pair(a_mine(2, i, d)), pair(a_mine(4, i, d)),
                         pair(a_mine(6, i, d)), pair(b_mine(0, j, d)), pair(b_mine(2, j, d)), c[0], c[1],
                         c[2], c[3]);
      }
    }
  }
}

/// Each block makes one kTile × kTile tile, and loads the next step while it multiplies this one.
template <int kTile>
__global__ __launch_bounds__(128) void product(const Element* x, const Element* weight, Element* out, int m,
                                               int n, int k) {
  const Tensor a = make_tensor(x, make_shape(m, k), make_stride(int64_t{k}, _1{}));
  const Tensor b = make_tensor(weight, make_shape(n, k), make_stride(int64_t{k}, _1{}));
  const int block_m = blockIdx.x % ceil_div(m, kTile), block_n = blockIdx.x / ceil_div(m, kTile);

  // (row, depth, buffer)
  using Buffers = Layout<Shape<Int<kTile>, Depth, _2>, Stride<Pitch, _1, Int<kTile * Pitch::value>>>;
  __shared__ ArrayEngine<Element, cosize_v<Buffers>> a_memory, b_memory;
  Tensor a_shared = make_tensor(a_memory.begin(), Buffers{});
  Tensor b_shared = make_tensor(b_memory.begin(), Buffers{});
  const auto start_step = [&](int step) {
    start_loading<kTile>(a, block_m, step, a_shared);
    start_loading<kTile>(b, block_n, step, b_shared);
    cp_async_fence();
  };

  // Each of 2 × 2 warps sums a quarter of the tile, in float32.
  constexpr int kHalf = kTile / 2;
  const int warp_m = threadIdx.x / 32 % 2 * kHalf, warp_n = threadIdx.x / 64 * kHalf;
  float registers[kHalf * kHalf / 32] = {};
  Tensor sums = make_tensor(&registers[0], Shape<_4, Int<kHalf / 16>, Int<kHalf / 8>>{});

  start_step(0);
  for (int step = 0, steps = ceil_div(k, Depth{}); step < steps; ++step) {
    cp_async_wait<0>();
    __syncthreads();  // this step has arrived, and everyone has finished with the other buffer
    if (step + 1 < steps) start_step(step + 1);
    multiply<kHalf>(&a_shared(warp_m, 0, step % 2), &b_shared(warp_n, 0, step % 2), sums);
  }

  // Sharing out a tensor of coordinates as the sums are tells each lane where its sums belong.
  const Tensor places =
      share_of<Shape<_16, _8>, Mma::CLayout>(make_identity_tensor(Shape<Int<kHalf>, Int<kHalf>>{}));
  CUTE_UNROLL
  for (int i = 0; i < size(sums); ++i) {
    const int row = block_m * kTile + warp_m + get<0>(places(i));
    const int column = block_n * kTile + warp_n + get<1>(places(i));
    if (row < m && column < n) out[int64_t{row} * n + column] = Element(registers[i]);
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
