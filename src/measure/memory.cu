#include <cfloat>
#include <cstring>

#include "core/overlap.h"
#include "cuda/pool.h"
#include "measure/memory.h"
#include "opsmith/element.h"
#include "opsmith/error.h"

namespace opsmith::measure {
namespace {

constexpr int kThreads = 256;

int blocks_for(int64_t count, Device device) {
  const int64_t resident = 8 * gpu(device).multiprocessors;
  return static_cast<int>(count < resident * kThreads ? ceil_div(count, kThreads) : resident);
}

/// A tensor's real numbers, in an order that depends only on its layout.
struct Numbers {
  explicit Numbers(const TensorView& tensor)
      : data(tensor.data),
        dtype(tensor.dtype),
        parts(is_complex(dtype) ? 2 : 1),
        count(tensor.numel() * parts),
        strides(tensor.strides) {
    if (is_complex(dtype)) dtype = dtype == DType::complex64 ? DType::float32 : DType::float64;
    const Span span = span_of(tensor);
    if (span.begin != 0 || span.bytes() != tensor.bytes()) shape = tensor.shape;
  }

  OPSMITH_HOST_DEVICE int64_t offset(int64_t index) const {
    if (shape.size() == 0) return index;
    int64_t place = index % parts;
    index /= parts;
    for (int i = shape.size() - 1; i >= 0; --i) {
      place += index % shape[i] * strides[i] * parts;
      index /= shape[i];
    }
    return place;
  }
  OPSMITH_HOST_DEVICE double real_at(int64_t offset) const {
    return dtype == DType::float64 ? static_cast<const double*>(data)[offset]
                                   : load_as<float>(data, dtype, offset);
  }
  OPSMITH_HOST_DEVICE int64_t integer_at(int64_t offset) const {
    if (dtype == DType::int64) return static_cast<const int64_t*>(data)[offset];
    if (dtype == DType::int32) return static_cast<const int32_t*>(data)[offset];
    return static_cast<const uint8_t*>(data)[offset];
  }

  const void* data;
  DType dtype;
  int parts;
  int64_t count;
  Dims shape;  ///< empty if the tensor is dense
  Dims strides;
};

struct FiniteSquare {
  Numbers numbers;

  OPSMITH_HOST_DEVICE double operator()(int64_t index) const {
    const double value = numbers.real_at(numbers.offset(index));
    return value * value <= DBL_MAX ? value * value : 0;
  }
};

struct Mismatch {
  Numbers got;
  Numbers wanted;
  Tolerance tolerance;
  bool floating;
  double largest;  ///< stands for infinity, since of two right answers only one may overflow

  OPSMITH_HOST_DEVICE double operator()(int64_t index) const {
    const int64_t offset = got.offset(index);
    if (!floating) return got.integer_at(offset) != wanted.integer_at(offset);
    const double a = got.real_at(offset);
    const double b = wanted.real_at(offset);
    if (a != a || b != b) return (a != a) != (b != b);
    const double target = clamp(b);
    return fabs(clamp(a) - target) > tolerance.relative * fabs(target) + tolerance.absolute;
  }
  OPSMITH_HOST_DEVICE double clamp(double value) const { return fmax(-largest, fmin(value, largest)); }
};

template <class Word>
struct DifferentWord {
  const Word* a;
  const Word* b;

  OPSMITH_HOST_DEVICE double operator()(int64_t index) const { return a[index] != b[index]; }
};

template <class Term>
__global__ void sum_kernel(const __grid_constant__ Term term, int64_t count, double* total) {
  double sum = 0;
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += step) sum += term(i);
  for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0U, sum, distance);
  if (threadIdx.x % 32 == 0 && sum != 0) atomicAdd(total, sum);
}

template <class Term>
double sum(const Term& term, int64_t count, Device device, Stream stream) {
  double total = 0;
  if (!device.is_cuda() || count == 0) {
    for (int64_t i = 0; i < count; ++i) total += term(i);
    return total;
  }
  PoolAllocator pool(device, stream);
  auto* on_device = static_cast<double*>(pool.allocate(sizeof total));
  cudaMemsetAsync(on_device, 0, sizeof total, stream);
  sum_kernel<<<blocks_for(count, device), kThreads, 0, stream>>>(term, count, on_device);
  cudaMemcpyAsync(&total, on_device, sizeof total, cudaMemcpyDeviceToHost, stream);
  const cudaError_t status = cudaGetLastError();
  pool.release(on_device);
  check_cuda(status, "comparing tensors");
  OPSMITH_CUDA(cudaStreamSynchronize(stream));
  return total;
}

__global__ void read_kernel(uint4* words, int64_t count) {
  unsigned seen = 0;
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
#pragma unroll 4
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += step) {
    const uint4 word = words[i];
    seen |= word.x | word.y | word.z | word.w;
  }
  if (seen) words->x = 0;  // never happens, but keeps the reads
}

double largest_finite(DType dtype) {
  if (dtype == DType::float16) return 65504;
  if (dtype == DType::float8_e5m2) return 57344;
  return dtype == DType::float64 ? DBL_MAX : FLT_MAX;
}

}  // namespace

void set_bytes(const TensorView& tensor, uint8_t byte, Stream stream) {
  const Span span = span_of(tensor);
  if (span.bytes() == 0) return;
  char* first = tensor.as<char>() + span.begin;
  if (tensor.device.is_cuda()) {
    OPSMITH_CUDA(cudaMemsetAsync(first, byte, span.bytes(), stream));
  } else {
    std::memset(first, byte, span.bytes());
  }
}

void read_through_cache(const TensorView& zeros, Stream stream) {
  const int64_t count = zeros.bytes() / static_cast<int64_t>(sizeof(uint4));
  read_kernel<<<blocks_for(count, zeros.device), kThreads, 0, stream>>>(zeros.as<uint4>(), count);
  OPSMITH_CUDA(cudaGetLastError());
}

double root_mean_square(const TensorView& tensor, Stream stream) {
  const Numbers numbers(tensor);
  if (numbers.count == 0 || !is_floating(numbers.dtype)) return 0;
  return sqrt(sum(FiniteSquare{numbers}, numbers.count, tensor.device, stream) / numbers.count);
}

int64_t count_mismatches(const TensorView& got, const TensorView& wanted, Tolerance tolerance,
                         Stream stream) {
  const Numbers numbers(got);
  const Mismatch mismatch{numbers, Numbers(wanted), tolerance, is_floating(numbers.dtype),
                          largest_finite(numbers.dtype)};
  return static_cast<int64_t>(sum(mismatch, numbers.count, got.device, stream));
}

bool same_bytes(const TensorView& a, const TensorView& b, Stream stream) {
  const Span span = span_of(a);
  const uint8_t* left = a.as<uint8_t>() + span.begin;
  const uint8_t* right = b.as<uint8_t>() + span.begin;
  if (!a.device.is_cuda()) return span.bytes() == 0 || std::memcmp(left, right, span.bytes()) == 0;
  if ((reinterpret_cast<uintptr_t>(left) | reinterpret_cast<uintptr_t>(right) | span.bytes()) % 8 != 0) {
    return sum(DifferentWord<uint8_t>{left, right}, span.bytes(), a.device, stream) == 0;
  }
  const DifferentWord<uint64_t> wide{reinterpret_cast<const uint64_t*>(left),
                                     reinterpret_cast<const uint64_t*>(right)};
  return sum(wide, span.bytes() / 8, a.device, stream) == 0;
}

}  // namespace opsmith::measure
