#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace opsmith::jit {

using Path = std::filesystem::path;

/// Returns OPSMITH_CACHE, or its default.
Path cache_folder();

/// Returns nothing if the file can't be read.
std::optional<std::string> contents_of(const Path& file);

/// Returns a hash as 16 hexadecimal digits. It detects edits and damage, but is not cryptographic.
std::string digest_of(std::string_view bytes);

/// Returns the digest of a file's content, "folder", or "absent".
std::string state_of(const Path& path);

}  // namespace opsmith::jit
