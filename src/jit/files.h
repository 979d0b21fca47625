#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace opsmith::jit {

using Path = std::filesystem::path;

/// Nothing if the file can't be read.
std::optional<std::string> contents_of(const Path& file);

/// Sixteen hexadecimal digits. It tells edits apart; it is no defence against a forger.
std::string digest_of(std::string_view bytes);

}  // namespace opsmith::jit
