#pragma once

#include <sys/stat.h>

#include <string>
#include <string_view>
#include <unordered_set>

namespace opsmith::tune {

/// A workload file that gains each entry once, though other processes may be adding to it. Each of its bytes
/// is read once. The file may also be a pipe, a terminal or standard output, which is written and never read.
class RecordingFile {
 public:
  /// What each entry begins with.
  static constexpr std::string_view kEntryStart = "\n[[groups.recorded]]";

  explicit RecordingFile(std::string path) : path_(std::move(path)) {}
  RecordingFile(const RecordingFile&) = delete;
  RecordingFile& operator=(const RecordingFile&) = delete;
  ~RecordingFile() { close(); }

  /// Starts the file if it is new. Throws if it can't be written, or holds anything but a recording.
  void open();
  /// Adds an entry unless the file has it, or throws as `open` does.
  void add(std::string_view entry);
  /// Lets a pipe's reader finish. A file may be opened again.
  void close();

 private:
  [[noreturn]] void refuse(std::string_view cause) const;
  void add_to_file(std::string_view entry);
  void write_to_stream(std::string_view text) const;
  /// Learns the entries that were added since the last call, or all of them if the file was replaced.
  void catch_up(int file, const struct stat& status);

  std::string path_;
  int stream_ = -1;
  std::unordered_set<std::string> entries_;
  ino_t inode_ = 0;
  size_t known_bytes_ = 0;
  std::string last_bytes_;  ///< the end of what is known, which tells a longer file from a rewritten one
};

}  // namespace opsmith::tune
