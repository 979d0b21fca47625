#include "jit/files.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <fstream>

namespace opsmith::jit {
namespace {

const char* setting(const char* name) {
  const char* value = std::getenv(name);
  return value && *value ? value : nullptr;
}

}  // namespace

Path cache_folder() {
  if (const char* chosen = setting("OPSMITH_CACHE")) return chosen;
  if (const char* shared = setting("XDG_CACHE_HOME")) return Path(shared) / "opsmith";
  const char* home = setting("HOME");
  const passwd* user = home ? nullptr : getpwuid(getuid());
  return Path(user ? user->pw_dir : home ? home : "/") / ".cache" / "opsmith";
}

std::optional<std::string> contents_of(const Path& file) {
  std::error_code failure;
  const auto size = std::filesystem::file_size(file, failure);
  if (failure) return std::nullopt;
  std::string bytes(size, '\0');
  std::ifstream stream(file, std::ios::binary);
  if (!stream.read(bytes.data(), static_cast<std::streamsize>(size))) return std::nullopt;
  return bytes;
}

std::error_code write_atomically(const Path& file, const Path& draft, std::string_view bytes) {
  std::ofstream stream(draft, std::ios::binary);
  stream << bytes;
  stream.close();
  std::error_code failure(stream ? 0 : errno ? errno : EIO, std::generic_category());
  if (!failure) std::filesystem::rename(draft, file, failure);
  if (failure) unlink(draft.c_str());  // the disk may be full
  return failure;
}

std::vector<Path> files_in(const Path& folder) {
  std::vector<Path> paths;
  std::error_code error;
  for (std::filesystem::directory_iterator file(folder, error), end; !error && file != end;
       file.increment(error)) {
    paths.push_back(file->path());
  }
  std::ranges::sort(paths);
  return paths;
}

std::string digest_of(std::string_view bytes) {
  char digits[17];
  std::snprintf(digits, sizeof digits, "%016zx", std::hash<std::string_view>{}(bytes));
  return digits;
}

std::string state_of(const Path& path) {
  if (const auto bytes = contents_of(path)) return digest_of(*bytes);
  std::error_code ignored;
  return std::filesystem::is_directory(path, ignored) ? "folder" : "absent";
}

}  // namespace opsmith::jit
