// The long frames of a live batch as the viewer takes them, so that Python need not look at a row.
// It is the "packed" codec of views/viewer/column_codec.py, without `near` and `values`.
#pragma once

#include <optional>

#include "frames/packing.h"

namespace cudaviz::viewer {

// The fields are those of PackedColumn in labextension/viewer/data/column-codec.ts.
struct SentColumn {
  const ColumnSpec* spec;
  size_t at;
  int planes;
  int64_t least;
  uint64_t bound;
  std::optional<size_t> valid;
  std::optional<int64_t> first;
  std::vector<std::string> labels;
};

struct SentFrame {
  const FrameSpec* spec;
  size_t rows;
  std::vector<SentColumn> columns;
};

struct Columns {
  std::vector<SentFrame> frames;
  size_t body_bytes = 0;
  std::string deflated_body;
};

Columns columns_of(const Rows& rows, int64_t origin_ns);

}  // namespace cudaviz::viewer
