#include "frames/viewer_columns.h"

#include <algorithm>
#include <numeric>

#include "frames/compression.h"

namespace cudaviz::viewer {
namespace {

using Values = std::vector<int64_t>;

bool is_sent(const ColumnSpec& column) { return column.sending != Sending::never; }

uint64_t minus(uint64_t one, uint64_t other) { return one - other; }
uint64_t magnitude(int64_t value) { return value < 0 ? minus(0, value) : value; }

// One at a time and in the same memory, which then stays in the core's cache.
class ColumnReader {
 public:
  explicit ColumnReader(const Rows::Parts& parts) : parts_(parts) {
    for (const PackedTable* part : parts.packed) contents_.push_back(part->open());
    whole_.values.reserve(parts.rows);
  }

  Column& read(size_t index) {
    Values memory = std::move(whole_.values);
    memory.clear();
    whole_ = {};
    whole_.values = std::move(memory);
    size_t rows = 0;
    for (size_t at = 0; at < contents_.size(); rows += parts_.packed[at++]->rows) {
      parts_.packed[at]->unpack(contents_[at], index, piece_);
      whole_.append(piece_, rows);
    }
    if (parts_.newest) whole_.append(parts_.newest->columns[index], rows);
    return whole_;
  }

 private:
  const Rows::Parts& parts_;
  std::vector<std::string> contents_;
  Column piece_, whole_;
};

// Where the new bytes start.
size_t grow(std::string& body, size_t bytes) {
  body.append(bytes, '\0');
  return body.size() - bytes;
}

// Each null takes a neighbour's value, which keeps the differences small.
size_t add_validity(Values& values, int64_t neighbour, std::string& body) {
  size_t start = grow(body, (values.size() + 7) / 8);
  for (size_t row = 0; row < values.size(); ++row) {
    if (values[row] == kNull) {
      values[row] = neighbour;
    } else {
      neighbour = values[row];
      body[start + row / 8] |= static_cast<char>(1 << row % 8);
    }
  }
  return start;
}

void add_planes(const Values& values, SentColumn& sent, std::string& body) {
  auto [least, most] = std::minmax_element(values.begin(), values.end());
  sent.least = *least;
  for (uint64_t range = minus(*most, *least); range; range >>= 8) ++sent.planes;
  sent.at = grow(body, sent.planes * values.size());
  char* next = body.data() + sent.at;
  for (int shift = 0; shift < 8 * sent.planes; shift += 8) {
    next =
        std::transform(values.begin(), values.end(), next, [shift, base = *least](int64_t value) {
          return static_cast<char>(minus(value, base) >> shift);
        });
  }
}

// Nothing if all its rows are null.
std::optional<SentColumn> add_column(const ColumnSpec& spec, Column& column, size_t rows,
                                     int64_t origin_ns, std::string& body) {
  Values& values = column.values;
  auto known = std::find_if(values.begin(), values.end(), [](int64_t v) { return v != kNull; });
  if (known == values.end()) return std::nullopt;
  int64_t first = *known;
  values.resize(rows, kNull);

  SentColumn sent{};
  sent.spec = &spec;
  sent.labels = std::move(column.texts);
  if (std::count(values.begin(), values.end(), kNull))
    sent.valid = add_validity(values, first, body);
  for (int64_t value : values) sent.bound = std::max(sent.bound, magnitude(value));
  if (spec.sending != Sending::values) {
    sent.first = spec.sending == Sending::moments ? minus(first, origin_ns) : first;
    std::adjacent_difference(values.begin(), values.end(), values.begin(), minus);
    values[0] = 0;
  }
  add_planes(values, sent, body);
  return sent;
}

}  // namespace

Columns columns_of(const Rows& rows, int64_t origin_ns) {
  Columns packed;
  std::string body;
  for (const auto& [spec, parts] : rows.by_frame()) {
    if (std::none_of(spec->columns.begin(), spec->columns.end(), is_sent)) continue;
    ColumnReader columns(parts);
    SentFrame& frame = packed.frames.emplace_back(SentFrame{spec, parts.rows, {}});
    for (size_t at = 0; at < spec->columns.size(); ++at) {
      if (!is_sent(spec->columns[at])) continue;
      auto sent = add_column(spec->columns[at], columns.read(at), parts.rows, origin_ns, body);
      if (sent) frame.columns.push_back(std::move(*sent));
    }
  }
  packed.body_bytes = body.size();
  packed.deflated_body = deflated(body);
  return packed;
}

}  // namespace cudaviz::viewer
