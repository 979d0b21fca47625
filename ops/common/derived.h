#pragma once

#include "opsmith/prepared.h"

namespace opsmith {

/// The result of `compute()`, which is called once for a prepared argument and then kept as its formats are.
template <class Compute>
const auto& derived(const Context& context, const Prepared& argument, const char* name,
                    const Compute& compute) {
  struct Kept : Prepared::Format {
    explicit Kept(const Compute& make) : value(make()) {}
    decltype(compute()) value;
  };
  return argument.format(context, name, {}, [&] { return new Kept(compute); }).value;
}

}  // namespace opsmith
