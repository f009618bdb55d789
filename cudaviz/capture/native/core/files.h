// Reading without Python, whose `open` the program may have replaced or be auditing.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <string>
#include <string_view>

namespace cudaviz {

inline bool ends_with(std::string_view path, std::string_view end) {
  return path.size() >= end.size() && path.substr(path.size() - end.size()) == end;
}

// Empty for anything but a regular file that can be read. Opening a pipe would take its input.
inline std::string read_file(const std::string& path) {
  std::string content;
  struct stat status;
  if (stat(path.c_str(), &status) || !S_ISREG(status.st_mode)) return content;
  int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return content;
  char block[1 << 14];
  for (ssize_t size; (size = read(descriptor, block, sizeof block)) > 0;) {
    content.append(block, size);
  }
  close(descriptor);
  return content;
}

}  // namespace cudaviz
