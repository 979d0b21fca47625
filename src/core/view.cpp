#include "opsmith/view.h"

#include <algorithm>

#include "opsmith/error.h"

namespace opsmith {
namespace {

void expect_rank(int64_t rank) {
  expect(rank <= kMaxRank, "rank ", rank, " is over the limit of ", kMaxRank);
}

Dims row_major_strides(const Dims& shape, DType dtype) {
  Dims strides = shape;
  int64_t stride = 1;
  int64_t bytes = 0;
  for (int i = shape.size() - 1; i >= 0; --i) {
    expect(shape[i] >= 0, "shape ", shape, " has a negative size");
    strides[i] = stride;
    const bool overflow = __builtin_mul_overflow(stride, std::max<int64_t>(shape[i], 1), &stride) ||
                          __builtin_mul_overflow(stride, size_of(dtype), &bytes);
    expect(!overflow, "shape ", shape, " is too large to address");
  }
  return strides;
}

}  // namespace

Dims::Dims(const int64_t* first, const int64_t* last) {
  expect_rank(last - first);
  for (; first != last; ++first) values_[size_++] = *first;
}

void Dims::push_back(int64_t value) {
  expect_rank(size_ + 1);
  values_[size_++] = value;
}

int64_t Dims::product() const {
  int64_t product = 1;
  for (const int64_t value : *this) product *= value;
  return product;
}

bool Dims::operator==(const Dims& other) const {
  return std::equal(begin(), end(), other.begin(), other.end());
}

void write(Text& text, const Dims& dims) {
  text.add("[");
  for (int i = 0; i < dims.size(); ++i) text.add(i ? "," : "", dims[i]);
  text.add("]");
}

bool broadcast(const Dims& a, const Dims& b, Dims& result) {
  const Dims shorter = a.size() < b.size() ? a : b;
  result = a.size() < b.size() ? b : a;
  for (int i = -shorter.size(); i < 0; ++i) {
    if (shorter[i] != 1 && result[i] != 1 && shorter[i] != result[i]) return false;
    if (shorter[i] != 1) result[i] = shorter[i];
  }
  return true;
}

void write(Text& text, Device device) {
  if (device.is_cuda()) {
    text.add("cuda:", device.index);
  } else {
    text.add("cpu");
  }
}

Layout::Layout(DType dtype, Device device, const Dims& shape)
    : dtype(dtype), device(device), shape(shape), strides(row_major_strides(shape, dtype)) {}

Layout::Layout(DType dtype, Device device, const Dims& shape, const Dims& given)
    : Layout(dtype, device, shape) {
  expect(given.size() == rank(), "strides ", given, " don't match shape ", shape);
  if (numel() == 0) return;
  int64_t next = 1;
  for (int i = rank() - 1; i >= 0; --i) {
    strides[i] = shape[i] == 1 ? next : given[i];
    expect(!__builtin_mul_overflow(strides[i], shape[i], &next), "strides ", given,
           " are too large to address");
  }
}

bool Layout::contiguous() const {
  int64_t expected = 1;
  for (int i = rank() - 1; i >= 0; --i) {
    if (shape[i] != 1 && strides[i] != expected) return numel() == 0;
    expected *= shape[i];
  }
  return true;
}

Dims Layout::broadcast_strides(const Dims& target) const {
  Dims result = target;
  for (int i = -target.size(); i < 0; ++i) result[i] = i >= -rank() && shape[i] != 1 ? strides[i] : 0;
  return result;
}

bool Layout::expands_to(const Dims& target) const {
  Dims common;
  return broadcast(shape, target, common) && common == target;
}

void write(Text& text, const Layout& layout) {
  text.add(layout.dtype, layout.shape);
  if (!layout.contiguous()) text.add(" strides ", layout.strides);
  if (layout.alignment != kMaxAlignment) text.add(" aligned to ", layout.alignment);
}

TensorView::TensorView(const Layout& layout, void* data) : Layout(layout), data(data) {
  const uintptr_t bits = reinterpret_cast<uintptr_t>(data) | kMaxAlignment;
  alignment = numel() == 0 ? kMaxAlignment : static_cast<int>(bits & -bits);
}

}  // namespace opsmith
