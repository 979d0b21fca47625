// The rules that every operator with a sparse matrix has for its arguments.
#pragma once

#include "opsmith/error.h"
#include "opsmith/problem.h"
#include "opsmith/sparse/matrix.h"

namespace opsmith::sparse {

inline const Pattern& pattern_of(const Problem& problem, const char* name) {
  const auto* pattern = dynamic_cast<const Pattern*>(&problem.prepared(name));
  expect<WrongType>(pattern != nullptr, name, " must be a sparse matrix");
  return *pattern;
}

inline const Layout& real_operand(const Problem& problem, const char* name) {
  const Layout& layout = problem[name];
  expect<WrongType>(layout.dtype <= DType::bfloat16, name, " has dtype ", layout.dtype,
                    ", but must be float16, bfloat16, float32 or float64");
  return layout;
}

/// The input that is named after the matrix, as "A_values" is after "A".
inline const Layout& values_of(const Problem& problem, const char* matrix) {
  const int64_t entries = pattern_of(problem, matrix).nnz();
  const Layout& values = real_operand(problem, Text(matrix, "_values").c_str());
  expect(values.shape == Dims{entries}, matrix, "'s values have shape ", values.shape, ", but it has ",
         entries, " entries");
  return values;
}

}  // namespace opsmith::sparse
