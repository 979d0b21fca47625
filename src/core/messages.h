// What the engine tells its user, and how the user stops it.
#pragma once

#include "opsmith/error.h"

namespace opsmith {

/// OPSMITH_LOG, read as the library loads: 1 shows each new decision and race, and 2 every call too.
extern const int log_level;

/// Writes a line to standard error.
void print_line(const Text& message);

/// How a host program, such as Python, takes part. Either function may throw.
struct Host {
  void (*warn)(const char* message) = nullptr;  ///< if null, warnings go to standard error
  void (*check_interrupt)() = nullptr;          ///< throws if the user wants long work to stop
};
/// Call it before anything runs.
void set_host(const Host& host);

/// Each message is given once in a process.
void warn(const Text& message);
void check_interrupt();

/// Runs `work`, and puts `prefix` before any complaint that it makes about an argument.
template <class Work, class... Parts>
auto prefix_errors(const Work& work, const Parts&... prefix) {
  try {
    return work();
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(prefix..., error.what());
  } catch (const WrongType& error) {
    throw WrongType(prefix..., error.what());
  }
}

}  // namespace opsmith
