#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace opsmith::jit {

using Path = std::filesystem::path;

/// Returns OPSMITH_CACHE, or its default.
Path cache_folder();

/// Returns nothing if the file can't be read.
std::optional<std::string> contents_of(const Path& file);

/// Writes `draft` and renames it to `file`, so that no reader sees part of the file.
std::error_code write_atomically(const Path& file, const Path& draft, std::string_view bytes);

/// Returns a folder's entries in order, or none if it is missing or can't be read.
std::vector<Path> files_in(const Path& folder);

/// Returns a hash as 16 hexadecimal digits. It detects edits and damage, but is not cryptographic.
std::string digest_of(std::string_view bytes);

/// Returns the digest of a file's content, "folder", or "absent".
std::string state_of(const Path& path);

}  // namespace opsmith::jit
