#include "tune/recording_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <utility>

#include "opsmith/error.h"

namespace opsmith::tune {
namespace {

constexpr std::string_view kTitle = "# Problems recorded by Opsmith, for `opsmith tune` and `opsmith bench`.";
constexpr std::string_view kVersion = "\nversion = 1\n";
constexpr size_t kLargestFile = 64 << 20;  // as for reading a workload file
constexpr size_t kRememberedBytes = 1024;

/// Gives fewer bytes if the file has fewer.
std::string read_at(int file, size_t offset, size_t count) {
  std::string bytes(count, '\0');
  bytes.resize(std::max<ssize_t>(pread(file, bytes.data(), count, static_cast<off_t>(offset)), 0));
  return bytes;
}

/// An editor may have changed an entry's line ends.
std::string key_of(std::string_view entry) {
  std::string key(entry);
  std::erase_if(key, [](char character) { return character == '\r' || character == '\n'; });
  return key;
}

/// The descriptor of standard output or error, if it is this file.
int standard_stream_of(const struct stat& file) {
  for (const int descriptor : {STDOUT_FILENO, STDERR_FILENO}) {
    struct stat status{};
    if (fstat(descriptor, &status) == 0 && status.st_dev == file.st_dev && status.st_ino == file.st_ino)
      return descriptor;
  }
  return -1;
}

}  // namespace

void RecordingFile::refuse(std::string_view cause) const {
  throw InvalidArgument("can't record problems in ", path_, ": ", std::string(cause));
}

void RecordingFile::open() {
  struct stat status{};
  if (stat(path_.c_str(), &status) != 0) return add_to_file("");
  if (const int standard = standard_stream_of(status); standard >= 0) {
    stream_ = fcntl(standard, F_DUPFD_CLOEXEC, 0);  // This shares the position of the program's own output.
  } else if (S_ISFIFO(status.st_mode) || S_ISCHR(status.st_mode)) {
    stream_ = ::open(path_.c_str(), O_WRONLY | O_CLOEXEC | O_NONBLOCK);  // It mustn't wait for a reader.
    if (stream_ >= 0) fcntl(stream_, F_SETFL, 0);
  } else {
    return add_to_file("");
  }
  if (stream_ < 0) refuse(errno == ENXIO ? "nothing is reading it" : std::strerror(errno));
  entries_.clear();
  known_bytes_ = 0;
  write_to_stream(std::string(kTitle).append(kVersion));
}

void RecordingFile::close() {
  if (stream_ >= 0) ::close(std::exchange(stream_, -1));
}

void RecordingFile::add(std::string_view entry) {
  if (stream_ < 0) return add_to_file(entry);
  if (entries_.insert(key_of(entry)).second) write_to_stream(entry);
}

void RecordingFile::write_to_stream(std::string_view text) const {
  while (!text.empty()) {
    const ssize_t written = write(stream_, text.data(), text.size());
    if (written < 0 && errno != EINTR) refuse(std::strerror(errno));
    text.remove_prefix(std::max<ssize_t>(written, 0));
  }
}

void RecordingFile::add_to_file(std::string_view entry) {
  const int file = ::open(path_.c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC | O_NONBLOCK, 0666);
  if (file < 0) refuse(std::strerror(errno));
  const std::unique_ptr<const int, void (*)(const int*)> closer(&file, [](const int* f) { ::close(*f); });
  flock(file, LOCK_EX);  // Where there are no locks, the worst is a repeated entry.

  struct stat status{};
  if (fstat(file, &status) != 0 || !S_ISREG(status.st_mode)) refuse("it is not a plain file");
  if (!(status.st_mode & 0222)) refuse("it is read-only");  // Root could write it all the same.
  const bool is_new = status.st_size == 0;
  if (status.st_size + entry.size() > kLargestFile)
    refuse(
        Text("it would be over the limit of ", kLargestFile >> 20, " MiB, so choose another file").c_str());
  if (!is_new && read_at(file, 0, kTitle.size()) != kTitle)
    refuse("it holds something other than a recording, so choose another file");
  catch_up(file, status);
  if (entries_.contains(key_of(entry))) return;

  const std::string added = (is_new ? std::string(kTitle).append(kVersion) : "").append(entry);
  const ssize_t written = write(file, added.data(), added.size());
  if (written == std::ssize(added)) return;
  const int cause = written < 0 ? errno : ENOSPC;
  // Half an entry would make the whole file unreadable.
  refuse(std::strerror(ftruncate(file, status.st_size) == 0 ? cause : errno));
}

void RecordingFile::catch_up(int file, const struct stat& status) {
  const size_t size = status.st_size;
  if (known_bytes_ == 0 || status.st_ino != inode_ || size < known_bytes_ ||
      read_at(file, known_bytes_ - last_bytes_.size(), last_bytes_.size()) != last_bytes_) {
    entries_.clear();
    last_bytes_.clear();
    known_bytes_ = 0;
    inode_ = status.st_ino;
  }
  const std::string added = read_at(file, known_bytes_, size - known_bytes_);
  for (size_t start = added.find(kEntryStart); start != added.npos;) {
    const size_t next = added.find(kEntryStart, start + 1);
    entries_.insert(key_of(std::string_view(added).substr(start, next - start)));
    start = next;
  }
  known_bytes_ += added.size();
  last_bytes_ += added;
  last_bytes_ = last_bytes_.substr(last_bytes_.size() - std::min(last_bytes_.size(), kRememberedBytes));
}

}  // namespace opsmith::tune
