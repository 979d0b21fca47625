#pragma once

#include "opsmith/dispatcher.h"
#include "opsmith/registry.h"

namespace opsmith {

/// The best estimate for a child plan, whose arguments are as for `Planner::child`.
inline double child_seconds(const Offers& offers, const Problem& parent, const char* op,
                            ArgumentList arguments) {
  Call call(Registry::global().find(op), arguments);
  if (parent.precision() == Precision::tf32) call.set(call.op().index_of("precision"), "tf32");
  Problem child(call, parent.deterministic());
  child.complete();
  const Candidates answers = Dispatcher::candidates(offers.context(), child, {}, false);
  require(!answers.accepted.empty(), "no kernel accepts its ", op);
  return answers.accepted.front().estimated_seconds;
}

}  // namespace opsmith
