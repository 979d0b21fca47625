// What the kernels of `sparse.compile` are made of. NVRTC and the host's compiler both read it, and it
// includes no other header, so that either takes a fraction of a second.
#pragma once

#include "opsmith/device/expression_launch.h"
#ifdef __CUDACC_RTC__
#include "opsmith/device/pdl.cuh"
#endif

namespace opsmith::generated {

#ifdef __CUDACC_RTC__
#define OPSMITH_MATH(name) name
inline float quick_exp(float x) { return __expf(x); }
struct Half {
  unsigned short bits;
  Half() = default;
  explicit Half(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  explicit operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
};
#else
#define OPSMITH_MATH(name) __builtin_##name
inline float quick_exp(float x) { return __builtin_expf(x); }
using Half = _Float16;
#endif

inline constexpr float kInfinity = __builtin_bit_cast(float, 0x7f800000U);

struct Bfloat16 {
  unsigned short bits;
  Bfloat16() = default;
  explicit Bfloat16(float x) {
    const auto wide = __builtin_bit_cast(unsigned, x);
    bits = x != x ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return __builtin_bit_cast(float, unsigned{bits} << 16); }
};

/// Adjacent features, which one thread computes.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Vector {
  T at[kCount];
};
template <class X>
inline constexpr int kWidth = 0;
template <class T, int kCount>
inline constexpr int kWidth<Vector<T, kCount>> = kCount;

template <class X>
auto element(const X& x, int i) {
  if constexpr (kWidth<X> > 0) {
    return x.at[i];
  } else {
    return x;
  }
}

/// Applies a function to scalars, or to each element of vectors and scalars.
template <class Function, class... X>
auto map(Function function, const X&... x) {
  constexpr int kCount = (kWidth<X> | ...);
  if constexpr (kCount > 0) {
    Vector<decltype(function(element(x, 0)...)), kCount> result;
#pragma unroll
    for (int i = 0; i < kCount; ++i) result.at[i] = function(element(x, i)...);
    return result;
  } else {
    return function(x...);
  }
}

#define OPSMITH_ELEMENTWISE(name, result, ...)                             \
  template <class... X>                                                    \
  auto name(const X&... args) {                                            \
    return map([]<class A>(__VA_ARGS__) -> A { return result; }, args...); \
  }
#define OPSMITH_REAL(name, x) \
  (sizeof(x) == 8 ? OPSMITH_MATH(name)(double(x)) : OPSMITH_MATH(name##f)(float(x)))
OPSMITH_ELEMENTWISE(add, x + y, A x, A y)
OPSMITH_ELEMENTWISE(subtract, x - y, A x, A y)
OPSMITH_ELEMENTWISE(multiply, (x * y), A x, A y)
OPSMITH_ELEMENTWISE(divide, x / y, A x, A y)
OPSMITH_ELEMENTWISE(negate, -x, A x)
OPSMITH_ELEMENTWISE(exp_of, OPSMITH_REAL(exp, x), A x)
OPSMITH_ELEMENTWISE(log_of, OPSMITH_REAL(log, x), A x)
OPSMITH_ELEMENTWISE(sqrt_of, OPSMITH_REAL(sqrt, x), A x)
OPSMITH_ELEMENTWISE(abs_of, OPSMITH_REAL(fabs, x), A x)
OPSMITH_ELEMENTWISE(relu, x < 0 ? 0 : x, A x)
OPSMITH_ELEMENTWISE(leaky_relu, x > 0 ? x : x * negative, A x, A negative)
OPSMITH_ELEMENTWISE(sigmoid, 1 / (1 + exp_of(-x)), A x)
OPSMITH_ELEMENTWISE(or_one, x == 0 ? 1 : x, A x)
OPSMITH_ELEMENTWISE(shift, x == -kInfinity ? 0 : x, A x)
OPSMITH_ELEMENTWISE(sign, (x > 0) - (x < 0), A x)
OPSMITH_ELEMENTWISE(slope, x > 0 ? 1 : negative, A x, A negative)
OPSMITH_ELEMENTWISE(gate, x <= 0 ? 0 : y, A x, A y)
OPSMITH_ELEMENTWISE(equal, x == y || (x != x && y != y), A x, A y)
OPSMITH_ELEMENTWISE(larger, x > y || x != x ? x : y, A x, A y)
/// For x ≤ 0, where the quick form's error grows only as the result vanishes.
OPSMITH_ELEMENTWISE(decay, sizeof(x) == 8 ? exp_of(x) : quick_exp(x), A x)
OPSMITH_ELEMENTWISE(if_at_least, x >= y ? then : otherwise, A x, A y, A then, A otherwise)
OPSMITH_ELEMENTWISE(select, counts ? x : 0, bool counts, A x)
OPSMITH_ELEMENTWISE(either, counts ? x : y, bool counts, A x, A y)
#undef OPSMITH_REAL
#undef OPSMITH_ELEMENTWISE
#undef OPSMITH_MATH

template <class To, class X>
auto cast(const X& x) {
  return map([](auto each) { return static_cast<To>(each); }, x);
}
/// A 16-bit type converts only to float.
template <class A, class T>
A widen(T x) {
  if constexpr (sizeof(T) == 2) {
    return static_cast<float>(x);
  } else {
    return static_cast<A>(x);
  }
}
/// The value in each element of a V.
template <class V, class X>
V fill(const X& value) {
  return map([]<class A>(A /*place*/, auto each) { return static_cast<A>(each); }, V{}, value);
}

template <class A, int kCount, class T>
Vector<A, kCount> load_vector(const T* from) {
  const Vector<T, kCount> whole = *reinterpret_cast<const Vector<T, kCount>*>(from);
  return cast<A>(whole);
}
template <class A, int kCount, class T>
Vector<A, kCount> load_strided(const T* from, long long stride) {
  Vector<A, kCount> result;
#pragma unroll
  for (int i = 0; i < kCount; ++i) result.at[i] = static_cast<A>(from[i * stride]);
  return result;
}
template <class T, class V>
void store_vector(T* to, const V& value) {
  *reinterpret_cast<Vector<T, kWidth<V>>*>(to) = cast<T>(value);
}
template <class T, class V>
void store_strided(T* to, long long stride, const V& value) {
#pragma unroll
  for (int i = 0; i < (kWidth<V> ? kWidth<V> : 1); ++i) to[i * stride] = static_cast<T>(element(value, i));
}

/// Reads every `kStep`-th column of a piece, one run of `kCount` ahead, so that no gather waits for its
/// index.
template <int kCount, int kStep>
class ColumnReader {
 public:
  int now[kCount];  ///< 0 past the end

  ColumnReader(const int* columns, unsigned first, unsigned end) : columns_(columns), end_(end) {
    read(first);
  }

  /// Moves to the run that begins at `first`.
  void advance(unsigned first) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) now[i] = next_[i];
    read(first + kCount * kStep);
  }

 private:
  void read(unsigned first) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) next_[i] = first + i * kStep < end_ ? columns_[first + i * kStep] : 0;
  }

  const int* columns_;
  unsigned end_;
  int next_[kCount];
};

// The states of reductions. `take` is given whether its point counts, so that loops need no branch.

template <class V>
struct Sum {
  V total{};

  template <class X>
  void take(bool counts, const X& term) {
    total = either(counts, add(total, term), total);
  }
  void merge(const Sum& other) { total = add(total, other.total); }
  V result() const { return total; }
};

template <class V>
struct Max {
  V largest = fill<V>(-kInfinity);
  int count = 0;

  template <class X>
  void take(bool counts, const X& term) {
    largest = either(counts, larger(largest, term), largest), count |= counts;
  }
  void merge(const Max& other) { take(other.count, other.largest); }
  V result() const { return select(count != 0, largest); }
};

/// A sum that is weighted by the online softmax of scores.
template <class V, class Score>
struct Weighted {
  V total{};
  Score row_max = fill<Score>(-kInfinity), row_sum{};

  template <class X>
  void take(bool counts, const X& term, const Score& score) {
    merge({fill<V>(select(counts, term)), either(counts, score, Weighted().row_max), fill<Score>(1)});
  }
  void merge(const Weighted& other) {
    // The larger's weight is 1, or NaN if it is infinite, so one exponential serves.
    const Score largest = larger(row_max, other.row_max), base = shift(largest);
    const Score less = decay(subtract(if_at_least(row_max, other.row_max, other.row_max, row_max), base));
    const Score one = add(fill<Score>(1), subtract(base, base));
    const Score own = if_at_least(row_max, other.row_max, one, less),
                theirs = if_at_least(row_max, other.row_max, less, one);
    total = add(multiply(total, own), multiply(other.total, theirs));
    row_sum = add(multiply(row_sum, own), multiply(other.row_sum, theirs));
    row_max = largest;
  }
  V result() const { return divide(total, or_one(row_sum)); }
};

/// Merges every `kStep`-th partial result, in order. A long row has hundreds, so several loads are in flight.
template <int kStep, class State>
void merge_partials(State& state, const State* partials, long long stride, unsigned first, unsigned end) {
  constexpr int kAtOnce = sizeof(State) <= 8 ? 16 : sizeof(State) <= 16 ? 8 : 4;
  for (; first < end; first += kAtOnce * kStep) {
    State loaded[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * kStep < end) loaded[i] = partials[(first + i * kStep) * stride];
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) state.merge(loaded[i]);
  }
}

/// Merges the states of `kCount` threads that are `kStep` apart. The whole warp calls it, and all get the
/// result.
template <int kStep, int kCount, class State>
State merge_across(State state) {
  if constexpr (kCount > 1) {
    struct Words {
      unsigned at[sizeof(State) / 4];
    };
    auto words = __builtin_bit_cast(Words, state);
#pragma unroll
    for (auto& word : words.at) word = __shfl_xor_sync(~0U, word, kStep);
    state.merge(__builtin_bit_cast(State, words));
    return merge_across<2 * kStep, kCount / 2>(state);
  }
  return state;
}

/// The sum of all the elements that a group's lanes hold.
template <int kLanes, class V>
auto sum_of_lanes(const Sum<V>& own) {
  Sum<decltype(element(own.total, 0))> sum{element(own.total, 0)};
#pragma unroll
  for (int i = 1; i < kWidth<V>; ++i) sum.total += element(own.total, i);
  return merge_across<1, kLanes>(sum).total;
}

/// Where an entry is in a matrix with sorted rows, or -1. With `lasts`, entries sort by those next.
inline int find_entry(const int* indptr, const int* columns, int row, int column, const int* lasts = nullptr,
                      int last = 0) {
  int low = indptr[row];
  const int end = indptr[row + 1];
  for (int high = end; low < high;) {
    const int middle = low + (high - low) / 2;
    const bool is_before =
        columns[middle] < column || (lasts && columns[middle] == column && lasts[middle] < last);
    is_before ? low = middle + 1 : high = middle;
  }
  return low < end && columns[low] == column && (!lasts || lasts[low] == last) ? low : -1;
}

}  // namespace opsmith::generated
