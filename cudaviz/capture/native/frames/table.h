// Rows of the schema's frames, column by column.
#pragma once

#include <map>
#include <unordered_map>

#include "frames/schema.h"

namespace cudaviz {

constexpr int64_t kNull = INT64_MIN;

using RowNumbers = std::vector<uint32_t>;

// Where the type has texts, a value is a place in `texts`. A list of integers is kept as its bytes.
class Column {
 public:
  // Shorter than its table if the last rows are null.
  std::vector<int64_t> values;
  std::vector<std::string> texts;

  int64_t operator[](size_t row) const { return row < values.size() ? values[row] : kNull; }
  int64_t value_or(size_t row, int64_t null) const {
    return (*this)[row] == kNull ? null : values[row];
  }
  // Empty for null.
  std::string_view text(size_t row) const {
    return (*this)[row] == kNull ? std::string_view() : texts[values[row]];
  }
  void set(size_t row, int64_t value);
  void set_text(size_t row, const std::string& text) { set(row, code_of(text)); }
  // All of its rows, if none are chosen.
  void append(const Column& other, size_t first_row, const RowNumbers* chosen = nullptr);
  // Adds the text if it is new.
  int64_t code_of(const std::string& text);
  size_t bytes() const;

 private:
  std::unordered_map<std::string, int64_t> codes_;
};

class Table {
 public:
  const FrameSpec* spec;
  size_t rows;
  std::vector<Column> columns;

  explicit Table(const FrameSpec& frame, size_t length = 0)
      : spec(&frame), rows(length), columns(frame.columns.size()) {}
  explicit Table(std::string_view frame, size_t length = 0) : Table(schema::frame(frame), length) {}

  Column& operator[](std::string_view column) { return columns[spec->index(column)]; }
  const Column& operator[](std::string_view column) const { return columns[spec->index(column)]; }

  // From another frame, the columns of the same name are taken.
  void append(const Table& other);
  void append(const Table& other, const RowNumbers& chosen);

  template <class Test>
  void keep_if(Test is_kept) {
    RowNumbers kept;
    for (uint32_t row = 0; row < rows; ++row) {
      if (is_kept(row)) kept.push_back(row);
    }
    if (kept.size() == rows) return;
    Table rest(*spec);
    rest.append(*this, kept);
    *this = std::move(rest);
  }
  // Those whose key a later row has.
  void drop_replaced_rows();
  size_t bytes() const;
};

// A table for each of some frames.
class Batch {
 public:
  std::map<std::string_view, Table> tables;

  Table& operator[](std::string_view frame);
  // Null if it has no rows.
  const Table* find(std::string_view frame) const;
  void add(const Table& table);
  void add(Table&& table);
  void add(const Batch& other);
  size_t rows() const;
  size_t bytes() const;
};

// From the first event's start to the last one's end. It is empty if `start` is above `end`.
struct TimeSpan {
  int64_t start = INT64_MAX, end = INT64_MIN;
};
TimeSpan time_span(const Table& table, TimeSpan so_far = {});

// With U+FFFD for each byte that is not UTF-8, which Arrow would refuse.
std::string as_utf8(std::string_view bytes);

}  // namespace cudaviz
