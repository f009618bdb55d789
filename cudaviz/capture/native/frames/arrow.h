// Tables in Arrow's layout, for Python and for the file.
#pragma once

#include <cstdlib>
#include <optional>

#include "frames/packing.h"

namespace cudaviz::arrow {

// Zeros at first. Those of one frame share an allocation, which can then have huge pages.
class Buffer {
 public:
  explicit Buffer(size_t size = 0);
  // Leaves this one with the rest.
  Buffer split_off(size_t size);
  char* data() const { return data_; }
  size_t size() const { return size_; }

 private:
  std::shared_ptr<void> allocation_;
  char* data_ = nullptr;
  size_t size_ = 0;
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
Frame frame_of(const FrameSpec& spec, const Rows::Parts& parts);

// An Arrow IPC stream.
std::string stream_of(const Frame& frame);

}  // namespace cudaviz::arrow
