#pragma once

#include <exception>

#include "opsmith/text.h"

namespace opsmith {

/// The base of all that Opsmith throws. Python sees RuntimeError unless a subclass says otherwise.
class Error : public std::exception {
 public:
  template <class... Parts>
  explicit Error(const Parts&... parts) : message_(parts...) {}
  const char* what() const noexcept override { return message_.c_str(); }

 private:
  Text message_;
};

/// An argument has the wrong value or shape (ValueError).
struct InvalidArgument : Error {
  using Error::Error;
};
/// An argument has the wrong type or dtype (TypeError).
struct WrongType : Error {
  using Error::Error;
};
/// The call is valid, but this kernel, or every kernel, declines it (opsmith.Unsupported).
struct Unsupported : Error {
  using Error::Error;
};
/// Host or device memory ran out (MemoryError).
struct OutOfMemory : Error {
  using Error::Error;
};

/// An operator's rule for its arguments: the condition, then the message for a caller who breaks it.
template <class Failure = InvalidArgument, class... Parts>
void expect(bool condition, const Parts&... message) {
  if (!condition) throw Failure(message...);
}

/// A kernel's precondition: the condition, then the reason for declining, with the offending values.
template <class... Parts>
void require(bool condition, const Parts&... reason) {
  if (!condition) throw Unsupported(reason...);
}

/// Throws unless `status`, a cudaError_t, is cudaSuccess.
void check_cuda(int status, const char* what);

}  // namespace opsmith

#define OPSMITH_CUDA(call) ::opsmith::check_cuda((call), #call)
