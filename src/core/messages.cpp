#include "core/messages.h"

#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <set>
#include <string>

#include "core/fork.h"

namespace opsmith {
namespace {

Host current_host;

int read_log_level() {
  const char* setting = std::getenv("OPSMITH_LOG");
  const std::string_view level = setting ? setting : "";
  if (level.empty() || level == "0") return 0;
  if (level == "2") return 2;
  if (level != "1") print_line(Text("OPSMITH_LOG is '", setting, "', but must be 0, 1 or 2: using 1"));
  return 1;
}

bool is_new(const Text& message) {
  static ForkSafeMutex mutex;
  static auto& given = *new std::set<std::string>;
  const std::lock_guard lock(mutex);
  return given.emplace(message.c_str()).second;
}

}  // namespace

const int log_level = read_log_level();

void print_line(const Text& message) { std::fprintf(stderr, "opsmith: %s\n", message.c_str()); }

void set_host(const Host& host) { current_host = host; }

void warn(const Text& message) {
  if (!is_new(message)) return;
  if (current_host.warn) return current_host.warn(message.c_str());
  print_line(Text("warning: ", message));
}

void check_interrupt() {
  if (current_host.check_interrupt) current_host.check_interrupt();
}

}  // namespace opsmith
