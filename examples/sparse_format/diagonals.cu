// A sparse format in one file: diagonals that are nearly full, which need no column indices. Opsmith's CSR
// takes the other entries, and the two results are combined for you.
//
//     opsmith check examples/sparse_format
//     opsmith bench examples/sparse_format --matrix banded.mtx
#include <algorithm>
#include <map>

#include "opsmith/sparse/format.h"

namespace {

using namespace opsmith;
using namespace opsmith::sparse;

constexpr double kLeastFill = 0.75;
constexpr int kThreads = 256;

struct Job {
  Product product;
  const int32_t* offsets;    // of each diagonal: its column minus its row
  const int32_t* positions;  // [row][diagonal], in the matrix's values; -1 where there is no entry
  int diagonals;
  int64_t elements;

  template <class T>
  __host__ __device__ void compute(int64_t element) const {
    const int64_t row = element / product.width;
    const int64_t feature = element % product.width;
    auto total = product.identity<Accumulator<T>>();
    for (int diagonal = 0; diagonal < diagonals; ++diagonal) {
      // Padding is skipped, not multiplied by zero, so that a NaN in x stays out of this row.
      if (const int32_t position = positions[row * diagonals + diagonal]; position >= 0)
        total = product.combine(total, product.term<T>(position, row + offsets[diagonal], feature));
    }
    product.store<T>(product.destinations[row], feature, total);
  }
};

template <class T>
__global__ void spmm_diagonals(const __grid_constant__ Job job) {
  const int64_t element = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (element < job.elements) job.compute<T>(element);
}

struct Diagonals : Part {
  void run(const Context& context, const Product& product) const override {
    const Job job{product, offsets.as<int32_t>(), positions.as<int32_t>(), count,
                  std::ssize(rows) * product.width};
    visit_real(product.dtype, [&]<class T>(std::type_identity<T>) {
      if (context.device.is_cuda()) {
        spmm_diagonals<T><<<ceil_div(job.elements, kThreads), kThreads, 0, context.stream>>>(job);
      } else {
        for (int64_t element = 0; element < job.elements; ++element) job.compute<T>(element);
      }
    });
  }

  int count = 0;
  Tensor offsets;
  Tensor positions;
};

// The decomposition rule. It runs once for a matrix, on the host.
std::unique_ptr<Part> take_diagonals(Entries& left, const Config& /*settings*/, Device device) {
  std::map<int32_t, int64_t> counts;
  for (int32_t row = 0; row < left.rows(); ++row) {
    for (int32_t at = left.indptr[row]; at < left.indptr[row + 1]; ++at) ++counts[left.indices[at] - row];
  }
  Indices offsets;
  for (const auto& [offset, count] : counts) {
    if (count >= kLeastFill * left.rows()) offsets.push_back(offset);
  }
  if (offsets.empty()) return nullptr;

  auto part = std::make_unique<Diagonals>();
  Indices positions(left.rows() * offsets.size(), -1);
  std::vector<bool> taken(left.indices.size());
  for (int32_t row = 0; row < left.rows(); ++row) {
    part->rows.push_back(row);
    for (int32_t at = left.indptr[row]; at < left.indptr[row + 1]; ++at) {
      const auto found = std::ranges::lower_bound(offsets, left.indices[at] - row);
      if (found == offsets.end() || *found != left.indices[at] - row) continue;
      int32_t& slot = positions[row * offsets.size() + (found - offsets.begin())];
      if (slot >= 0) continue;  // a duplicate is left for CSR
      slot = left.positions[at];
      taken[at] = true;
      ++part->entries;
    }
  }
  left.remove(taken);
  part->name = Text(offsets.size(), " diagonals");
  part->slots = std::ssize(positions);
  part->count = static_cast<int>(offsets.size());
  part->offsets = upload(offsets, device);
  part->positions = upload(positions, device);
  return part;
}

struct WithDiagonals : Composed {
  WithDiagonals(const Problem& problem, Planner& planner) : Composed(problem, planner, {take_diagonals}) {}
};

const KernelOf<WithDiagonals> on_gpu({.name = "cuda.diagonals", .operators = "spmm"});
const KernelOf<WithDiagonals> on_cpu({.name = "cpu.diagonals",
                                      .operators = "spmm",
                                      .device = DeviceKind::cpu});

}  // namespace
