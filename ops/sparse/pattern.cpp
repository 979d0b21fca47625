// Patterns are validated and reordered on the host, whichever device holds them.
#include <pthread.h>

#include <atomic>
#include <cmath>
#include <map>
#include <mutex>

#include "../common/derived.h"
#include "host.h"

namespace opsmith::sparse {
namespace {

/// The live patterns, by the address of their `indptr`.
struct LivePatterns {
  std::mutex mutex;
  std::map<const void*, const Pattern*> patterns;
};
LivePatterns& live() {
  static LivePatterns& instance = *new LivePatterns;
  return instance;
}

// A child that is forked while another thread holds the lock would wait for ever.
[[maybe_unused]] const int fork_handlers =
    pthread_atfork([] { live().mutex.lock(); }, [] { live().mutex.unlock(); }, [] { live().mutex.unlock(); });

bool same_array(const TensorView& given, const TensorView& own) {
  return given.device == own.device && given.dtype == own.dtype && given.shape == own.shape &&
         (own.numel() == 0 || (given.data == own.data && given.contiguous()));
}

std::shared_ptr<const Pattern> owner_of(const TensorView& indptr, const TensorView& indices,
                                        int64_t columns) {
  const std::lock_guard lock(live().mutex);
  const auto found = live().patterns.find(indptr.data);
  if (found == live().patterns.end()) return nullptr;
  const Pattern& pattern = *found->second;
  const bool same = same_array(indptr, pattern.indptr()) && same_array(indices, pattern.indices());
  return same && columns == pattern.columns() ? pattern.weak_from_this().lock() : nullptr;
}

void expect_shape(int64_t rows, int64_t columns) {
  expect(std::min(rows, columns) >= 0 && std::max(rows, columns) <= kLargestCount, "shape is ",
         Dims{rows, columns}, ", but each size must be from 0 to ", kLargestCount);
}

void expect_indices(const TensorView& array, const char* name, Device device) {
  expect<WrongType>(array.dtype == DType::int32 || array.dtype == DType::int64, name, " has dtype ",
                    array.dtype, ", but must be int32 or int64");
  expect(array.rank() == 1, name, " has shape ", array.shape, ", but must have one dimension");
  expect(array.numel() <= kLargestCount, name, " has ", array.numel(), " elements, over the limit of ",
         kLargestCount);
  expect(array.device == device, name, " is on ", array.device, ", but the matrix is on ", device);
}

/// The array on the host, in 32 bits. `refuse(place, value)` throws for one that is not in [0, limit).
template <class Refuse>
Indices read(const Context& context, const TensorView& array, int64_t limit, const Refuse& refuse) {
  expect<Error>(!context.capturing(),
                "a sparse matrix can't be validated during graph capture: make it before capturing");
  // The workers can't use the caller's stream: cudaStreamPerThread names another stream on each of them.
  synchronize(context);
  const Context copying = own_context(context.device);
  constexpr int64_t kChunk = 1 << 20;
  const int64_t stride = array.strides[0];
  Indices narrowed(array.numel());
  const auto read_chunk = [&](int64_t first) {
    Layout layout(array.dtype, array.device, {std::min(kChunk, array.numel() - first)}, {stride});
    Tensor chunk({layout, array.as<char>() + first * stride * size_of(array.dtype)}, nullptr);
    if (array.device.is_cuda()) {
      layout.device = Device::cpu();
      const Tensor copy = Tensor::empty(layout);
      copy_span(chunk, copy, copying.stream);
      synchronize(copying);
      chunk = copy;
    }
    const auto narrow = [&, count = layout.numel()](const auto* values) {
      for (int64_t i = 0; i < count; ++i) {
        const int64_t value = values[i * stride];
        if (value < 0 || value >= limit) refuse(first + i, value);
        narrowed[first + i] = static_cast<int32_t>(value);
      }
    };
    array.dtype == DType::int32 ? narrow(chunk.as<int32_t>()) : narrow(chunk.as<int64_t>());
  };
  in_parallel(ceil_div(array.numel(), kChunk), array.numel() / 4, [&](int64_t first, int64_t last) {
    for (int64_t chunk = first; chunk < last; ++chunk) read_chunk(chunk * kChunk);
  });
  return narrowed;
}

Tensor upload_indices(const Indices& indices, Device device) {
  Tensor tensor = upload(indices, device);
  static_cast<Layout&>(tensor) = Layout(DType::int32, device, {std::ssize(indices)});
  tensor.read_only = true;
  return tensor;
}

/// SplitMix64's finaliser.
uint64_t mix(uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

/// A count that is small beside the matrix has a floor, so that chance doesn't tell two samples apart.
Dims statistics_of(const Pattern& pattern, const Indices& indices) {
  const Indices& indptr = pattern.host_indptr();
  std::atomic<int64_t> runs = 0, beyond_two_four = 0, like_previous = 0, logarithms = 0;
  in_parallel(pattern.rows(), pattern.nnz(), [&](int64_t first, int64_t last) {
    int64_t own_runs = 0, own_beyond = 0, own_like = 0, own_logarithms = 0;
    for (int64_t row = first; row < last; ++row) {
      const int64_t begin = indptr[row], length = indptr[row + 1] - begin;
      for (int64_t at = begin; at < begin + length; ++at) {
        own_runs += at == begin || indices[at] - 1 != indices[at - 1];
        own_beyond += at >= begin + 2 && indices[at] / 4 == indices[at - 2] / 4;
      }
      own_like += length > 0 && row > 0 && pattern.landmarks()[row] == pattern.landmarks()[row - 1];
      if (length > 0) own_logarithms += length * std::lround(64 * std::log2(length));
    }
    runs += own_runs, beyond_two_four += own_beyond, like_previous += own_like, logarithms += own_logarithms;
  });
  const int64_t nnz = std::max<int64_t>(pattern.nnz(), 1);
  // It is the geometric mean over the entries, which one hub doesn't sway.
  const int64_t row_length = std::llround(16 * std::exp2(static_cast<double>(logarithms) / 64 / nnz));
  return {pattern.rows(),
          pattern.columns(),
          nnz,
          row_length,
          runs,
          beyond_two_four + nnz / 16,
          like_previous + pattern.rows() / 2};
}

}  // namespace

Pattern::Pattern(Indices indptr, const Indices& indices, int64_t columns, Device device)
    : host_indptr_(std::move(indptr)),
      landmarks_(rows()),
      columns_(columns),
      indptr_(upload_indices(host_indptr_, device)),
      indices_(upload_indices(indices, device)) {
  // A sum over the rows, so that it doesn't depend on how threads share them.
  std::atomic<uint64_t> fingerprint = mix(rows() << 32 | columns);
  std::atomic<bool> canonical = true;
  in_parallel(rows(), nnz(), [&](int64_t first, int64_t last) {
    uint64_t sum = 0;
    bool increasing = true;
    for (int64_t row = first; row < last; ++row) {
      uint64_t of_row = mix(row + 1);
      int32_t previous = -1;
      uint64_t least = UINT64_MAX;
      for (int64_t at = host_indptr_[row]; at < host_indptr_[row + 1]; ++at) {
        of_row += mix((at + 1) << 32 | indices[at]);
        least = std::min(least, mix(indices[at] + uint64_t{1}) << 32 | indices[at]);
        increasing &= indices[at] > previous;
        previous = indices[at];
      }
      sum += mix(of_row);
      landmarks_[row] = std::max(static_cast<int32_t>(least), 0);
    }
    fingerprint += sum;
    if (!increasing) canonical = false;
  });
  fingerprint_ = fingerprint >> 1;  // a Problem prints it as a signed number
  canonical_ = canonical;
  for (int64_t row = 0; row < rows(); ++row)
    longest_row_ = std::max<int64_t>(longest_row_, host_indptr_[row + 1] - host_indptr_[row]);
  statistics_ = statistics_of(*this, indices);
  const std::lock_guard lock(live().mutex);
  live().patterns[indptr_.data] = this;
}

Pattern::~Pattern() {
  const std::lock_guard lock(live().mutex);
  live().patterns.erase(indptr_.data);
}

std::shared_ptr<const Pattern> Pattern::from_csr(const Context& context, const TensorView& indptr,
                                                 const TensorView& indices, int64_t rows, int64_t columns) {
  expect_shape(rows, columns);
  expect_indices(indptr, "indptr", context.device);
  expect_indices(indices, "indices", context.device);
  expect(indptr.numel() == rows + 1, "indptr has ", indptr.numel(), " elements, but ", rows, " rows need ",
         rows + 1);
  if (auto known = owner_of(indptr, indices, columns)) return known;

  const int64_t nnz = indices.numel();
  Indices offsets = read(context, indptr, nnz + 1, [&](int64_t place, int64_t value) {
    throw InvalidArgument("indptr has row ", std::max<int64_t>(place - 1, 0), place ? " end" : " start",
                          " at ", value, ", but indices has ", nnz, " elements");
  });
  expect(offsets[0] == 0, "indptr has row 0 start at ", offsets[0], ", but it must start at 0");
  if (const auto fall = std::ranges::is_sorted_until(offsets); fall != offsets.end()) {
    throw InvalidArgument("indptr decreases at row ", fall - offsets.begin() - 1, ", from ", fall[-1], " to ",
                          *fall);
  }
  expect(offsets.back() == nnz, "indptr has the last row end at ", offsets.back(), ", but indices has ", nnz,
         " elements");
  const Indices narrowed = read(context, indices, columns, [&](int64_t place, int64_t value) {
    throw InvalidArgument("row ", std::ranges::upper_bound(offsets, place) - offsets.begin() - 1,
                          " has the column index ", value, ", but the matrix has ", columns, " columns");
  });
  return std::shared_ptr<Pattern>(new Pattern(std::move(offsets), narrowed, columns, context.device));
}

Reordered Pattern::from_coo(const Context& context, const TensorView& row_indices,
                            const TensorView& column_indices, int64_t rows, int64_t columns) {
  expect_shape(rows, columns);
  expect_indices(row_indices, "rows", context.device);
  expect_indices(column_indices, "columns", context.device);
  expect(row_indices.shape == column_indices.shape, "rows has ", row_indices.numel(),
         " elements, but columns has ", column_indices.numel());
  const Indices entry_rows = read(context, row_indices, rows, [&](int64_t place, int64_t value) {
    throw InvalidArgument("entry ", place, " is in row ", value, ", but the matrix has ", rows, " rows");
  });
  const Indices entry_columns = read(context, column_indices, columns, [&](int64_t place, int64_t value) {
    throw InvalidArgument("row ", entry_rows[place], " has the column index ", value, " (entry ", place,
                          "), but the matrix has ", columns, " columns");
  });
  return sorted(entry_rows, entry_columns, rows, columns, context.device);
}

Reordered Pattern::sorted(const Indices& row_indices, const Indices& column_indices, int64_t rows,
                          int64_t columns, Device device) {
  Grouped by_row = group_by(row_indices, rows);
  Indices indices(column_indices.size());
  in_parallel(rows, std::ssize(indices), [&](int64_t first, int64_t last) {
    std::vector<int64_t> keys;
    for (int64_t row = first; row < last; ++row) {
      int32_t at = by_row.offsets[row];
      keys.clear();
      for (int32_t i = at; i < by_row.offsets[row + 1]; ++i)
        keys.push_back(int64_t{column_indices[by_row.order[i]]} << 32 | by_row.order[i]);
      if (!std::ranges::is_sorted(keys)) std::ranges::sort(keys);
      for (const int64_t key : keys) {
        indices[at] = static_cast<int32_t>(key >> 32);
        by_row.order[at++] = static_cast<int32_t>(key);
      }
    }
  });
  // The pattern keeps the order alive, since a graph that uses the one gathers its values by the other.
  const Tensor order = upload_indices(by_row.order, device);
  const auto release = [order](const Pattern* pattern) { delete pattern; };
  return {std::shared_ptr<Pattern>(new Pattern(std::move(by_row.offsets), indices, columns, device), release),
          order};
}

Indices Pattern::host_indices() const {
  Indices copy(nnz());
  const Context context = own_context(device());
  copy_span(indices_, {{DType::int32, Device::cpu(), {nnz()}}, copy.data()}, context.stream);
  synchronize(context);
  return copy;
}

std::shared_ptr<const Pattern> Pattern::to(Device target) const {
  if (target == device()) return shared_from_this();
  return std::shared_ptr<Pattern>(new Pattern(host_indptr_, host_indices(), columns_, target));
}

const Reordered& Pattern::transposed(const Context& context) const {
  return derived(context, *this, "transposed", [&] {
    return sorted(host_indices(), expand_rows(host_indptr_), columns_, rows(), device());
  });
}

Matrix Matrix::transposed(const Context& context) const {
  const Reordered& other = pattern->transposed(context);
  const Tensor moved = Tensor::empty({values.dtype, values.device, values.shape}, context.stream);
  gather(context, values, other.order, moved);
  return {other.pattern, moved};
}

}  // namespace opsmith::sparse
