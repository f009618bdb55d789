// A column is the differences between its values. Each is a varint, and one that repeats is
// followed by a count. Then zstd finds the program's loops.
#include "frames/packing.h"

#include <cstring>

#include "frames/compression.h"

namespace cudaviz {
namespace {

constexpr size_t kLongestVarint = 10;

void put_varint(char*& at, uint64_t value) {
  for (; value >= 0x80; value >>= 7) *at++ = static_cast<char>(value | 0x80);
  *at++ = static_cast<char>(value);
}

uint64_t get_varint(const char*& at) {
  uint64_t value = 0;
  for (int shift = 0;; shift += 7) {
    auto byte = static_cast<unsigned char>(*at++);
    value |= static_cast<uint64_t>(byte & 0x7F) << shift;
    if (byte < 0x80) return value;
  }
}

uint64_t zigzag(uint64_t step) { return step << 1 ^ -(step >> 63); }
uint64_t unzigzag(uint64_t code) { return code >> 1 ^ -(code & 1); }

// A step of 0 is followed by how many rows have it.
void put_values(char*& at, const std::vector<int64_t>& values) {
  put_varint(at, values.size());
  uint64_t previous = 0;
  for (size_t row = 0; row < values.size();) {
    size_t first = row;
    while (row < values.size() && static_cast<uint64_t>(values[row]) == previous) ++row;
    if (row > first) {
      *at++ = 0;
      put_varint(at, row - first);
    } else {
      put_varint(at, zigzag(values[row] - previous));
      previous = values[row++];
    }
  }
}

void get_values(const char*& at, std::vector<int64_t>& values) {
  values.resize(get_varint(at));
  uint64_t previous = 0;
  for (int64_t *value = values.data(), *end = value + values.size(); value < end;) {
    if (uint64_t code = get_varint(at)) {
      *value++ = static_cast<int64_t>(previous += unzigzag(code));
    } else {
      value = std::fill_n(value, get_varint(at), static_cast<int64_t>(previous));
    }
  }
}

}  // namespace

PackedTable::PackedTable(const Table& table) : spec(table.spec), rows(table.rows) {
  // Only the pages that are written take memory.
  size_t room = table.bytes() + table.columns.size() * 2 * (rows + kLongestVarint);
  std::unique_ptr<char[]> content(new char[room]);
  char* at = content.get();
  for (const Column& column : table.columns) {
    starts_.push_back(static_cast<uint32_t>(at - content.get()));
    put_values(at, column.values);
    put_varint(at, column.texts.size());
    for (const std::string& text : column.texts) {
      put_varint(at, text.size());
      at += text.copy(at, text.size());
    }
  }
  unpacked_bytes_ = at - content.get();
  payload_ = compressed({content.get(), unpacked_bytes_});
}

std::string PackedTable::open() const { return decompressed(payload_, unpacked_bytes_); }

void PackedTable::unpack(const std::string& content, size_t index, Column& column) const {
  const char* at = content.data() + starts_[index];
  Column fresh;
  fresh.values = std::move(column.values);
  get_values(at, fresh.values);
  fresh.texts.resize(get_varint(at));
  for (std::string& text : fresh.texts) {
    size_t size = get_varint(at);
    text.assign(at, size);
    at += size;
  }
  column = std::move(fresh);
}

void PackedTable::unpack(Table& table, size_t first_column, size_t end_column) const {
  std::string content = open();
  table.rows = rows;
  for (size_t index = first_column; index < std::min(end_column, table.columns.size()); ++index) {
    unpack(content, index, table.columns[index]);
  }
}

Chunk::Chunk(const Batch& batch, Frames frames) {
  for (const auto& [name, table] : batch.tables) {
    if (!table.rows || (frames == Frames::bounded && !table.spec->is_bounded)) continue;
    bytes += tables.emplace_back(table).bytes();
    rows += table.rows;
    if (name != "ranges") first_ns = std::min(first_ns, time_span(table).start);
  }
}

const Chunk& Rows::pack_newest() {
  chunks.push_back(std::make_shared<Chunk>(newest));
  newest = {};
  return *chunks.back();
}

void Rows::append(const Rows& later) {
  if (newest.rows() && !later.chunks.empty()) pack_newest();
  chunks.insert(chunks.end(), later.chunks.begin(), later.chunks.end());
  newest.add(later.newest);
}

std::vector<Rows> Rows::pieces() const {
  std::vector<Rows> all;
  for (const auto& chunk : chunks) all.push_back({{chunk}, {}});
  all.push_back({{}, newest});
  return all;
}

std::map<const FrameSpec*, Rows::Parts> Rows::by_frame() const {
  std::map<const FrameSpec*, Parts> frames;
  for (const auto& chunk : chunks) {
    for (const PackedTable& table : chunk->tables) {
      frames[table.spec].packed.push_back(&table);
      frames[table.spec].rows += table.rows;
    }
  }
  for (const auto& [name, table] : newest.tables) {
    if (!table.rows) continue;
    frames[table.spec].newest = &table;
    frames[table.spec].rows += table.rows;
  }
  return frames;
}

size_t Rows::count() const {
  size_t total = newest.rows();
  for (const auto& chunk : chunks) total += chunk->rows;
  return total;
}

}  // namespace cudaviz
