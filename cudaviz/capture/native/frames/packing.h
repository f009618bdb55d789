// Tables in a few bytes a row, for as long as nobody reads them.
#pragma once

#include <memory>

#include "frames/table.h"

namespace cudaviz {

class PackedTable {
 public:
  const FrameSpec* spec;
  size_t rows;

  explicit PackedTable(const Table& table);
  // Into a table of its frame, whose memory is used again. Other columns are left null.
  void unpack(Table& table, size_t first_column = 0, size_t end_column = SIZE_MAX) const;
  // For one column at a time, from what `open` has returned.
  std::string open() const;
  void unpack(const std::string& content, size_t index, Column& column) const;
  size_t bytes() const {
    return payload_.size() + starts_.size() * sizeof(uint32_t) + sizeof *this;
  }

 private:
  std::string payload_;
  size_t unpacked_bytes_;
  // Of each column, once the payload is decompressed.
  std::vector<uint32_t> starts_;
};

// Consecutive rows, packed. It never changes, so any thread may read it.
struct Chunk {
  std::vector<PackedTable> tables;
  size_t rows = 0, bytes = 0;
  // Of any event but a range, which may have begun long ago.
  int64_t first_ns = INT64_MAX;

  enum class Frames { all, bounded };
  explicit Chunk(const Batch& batch, Frames frames = Frames::all);
};

using SharedChunk = std::shared_ptr<const Chunk>;

// Rows in the order in which they came.
struct Rows {
  std::vector<SharedChunk> chunks;
  Batch newest;

  // One frame's.
  struct Parts {
    std::vector<const PackedTable*> packed;
    const Table* newest = nullptr;
    size_t rows = 0;
  };

  // Returns the new chunk.
  const Chunk& pack_newest();
  void append(const Rows& later);
  size_t count() const;
  // One for each chunk, and one for the newest.
  std::vector<Rows> pieces() const;
  // Each frame that has rows.
  std::map<const FrameSpec*, Parts> by_frame() const;
};

}  // namespace cudaviz
