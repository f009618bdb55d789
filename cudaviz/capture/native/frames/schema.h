// The frames of trace/schema.py, as Python describes them once.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace cudaviz {

enum class ColumnType : uint8_t { int64, int32, flag, text, label, ints };

// How a live view gets a column: the last two as differences, and moments from its own origin.
enum class Sending : uint8_t { never, values, steps, moments };

struct ColumnSpec {
  std::string name;
  ColumnType type;
  Sending sending;
  // All that it may hold, where the schema lists them.
  std::vector<std::string> labels;

  bool has_texts() const { return type >= ColumnType::text; }
};

struct FrameSpec {
  std::string name;
  std::vector<ColumnSpec> columns;
  std::vector<std::string> times, key;
  bool is_bounded;
  // The first message of an Arrow stream of this frame.
  std::string arrow_schema;

  // -1 if it has no such column.
  int find(std::string_view column) const;
  // Throws std::out_of_range instead.
  size_t index(std::string_view column) const;
};

namespace schema {

// Before the first recording. Later calls change nothing.
void describe(std::vector<FrameSpec> frames);
// Throws std::out_of_range for an unknown name.
const FrameSpec& frame(std::string_view name);

}  // namespace schema
}  // namespace cudaviz
