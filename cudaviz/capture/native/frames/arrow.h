// Tables in Arrow's layout, for Python and for the file.
#pragma once

#include <cstdlib>
#include <optional>

#include "frames/packing.h"

namespace cudaviz::arrow {

// Zeros at first, in pages that take no memory until they are written.
class Buffer {
 public:
  explicit Buffer(size_t size = 0);
  char* data() const { return bytes_.get(); }
  size_t size() const { return size_; }

 private:
  std::unique_ptr<char, void (*)(void*)> bytes_;
  size_t size_;
};

struct Array {
  size_t length = 0, nulls = 0;
  // The validity first, which is empty if nothing is null.
  std::vector<Buffer> buffers;
  // A label's dictionary, or a list's items.
  std::unique_ptr<Array> child;
};

struct Frame {
  const FrameSpec* spec;
  size_t rows;
  std::vector<Array> columns;
};

Frame frame_of(const Table& table);
// Each frame that has rows, in one piece.
std::vector<Frame> frames_of(const Rows& rows);

// An Arrow IPC stream.
std::string stream_of(const Frame& frame);

}  // namespace cudaviz::arrow
