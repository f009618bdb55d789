#include "frames/table.h"

#include <algorithm>
#include <set>

namespace cudaviz {
namespace {

constexpr size_t kBytesAText = 100;

void append_rows(Table& target, const Table& source, const RowNumbers* chosen) {
  for (size_t at = 0; at < target.columns.size(); ++at) {
    const ColumnSpec& spec = target.spec->columns[at];
    int own = source.spec == target.spec ? static_cast<int>(at) : source.spec->find(spec.name);
    if (own >= 0) target.columns[at].append(source.columns[own], target.rows, chosen);
  }
  target.rows += chosen ? chosen->size() : source.rows;
}

// 0 if the bytes start with no valid character.
size_t character_bytes(std::string_view bytes) {
  auto lead = static_cast<unsigned char>(bytes[0]);
  size_t count = lead < 0x80 ? 1 : lead < 0xC2 ? 0 : lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  if (count < 2) return count;
  if (lead > 0xF4 || bytes.size() < count) return 0;
  // The second byte's range rules out long forms, surrogates and what lies beyond U+10FFFF.
  int low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  int high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  for (size_t at = 1; at < count; ++at, low = 0x80, high = 0xBF) {
    if (int byte = static_cast<unsigned char>(bytes[at]); byte < low || byte > high) return 0;
  }
  return count;
}

}  // namespace

void Column::set(size_t row, int64_t value) {
  if (row >= values.size()) values.resize(row + 1, kNull);
  values[row] = value;
}

void Column::append(const Column& other, size_t first_row, const RowNumbers* chosen) {
  if (other.values.empty()) return;
  values.resize(first_row, kNull);
  if (chosen) {
    for (uint32_t row : *chosen) values.push_back(other[row]);
  } else {
    values.insert(values.end(), other.values.begin(), other.values.end());
  }
  if (other.texts.empty()) return;
  std::vector<int64_t> codes(other.texts.size(), kNull);
  for (auto value = values.begin() + first_row; value != values.end(); ++value) {
    if (*value == kNull) continue;
    if (codes[*value] == kNull) codes[*value] = code_of(other.texts[*value]);
    *value = codes[*value];
  }
}

int64_t Column::code_of(const std::string& text) {
  // Unpacking fills `texts` alone.
  for (size_t at = codes_.size(); at < texts.size(); ++at) codes_.emplace(texts[at], at);
  auto [entry, is_new] = codes_.try_emplace(text, texts.size());
  if (is_new) texts.push_back(text);
  return entry->second;
}

size_t Column::bytes() const {
  size_t total = values.size() * sizeof(int64_t);
  for (const std::string& text : texts) total += 2 * text.size() + kBytesAText;
  return total;
}

void Table::append(const Table& other) { append_rows(*this, other, nullptr); }

void Table::append(const Table& other, const RowNumbers& chosen) {
  append_rows(*this, other, &chosen);
}

void Table::drop_replaced_rows() {
  if (spec->key.empty()) return;
  std::vector<const Column*> parts;
  for (const std::string& name : spec->key) parts.push_back(&(*this)[name]);
  std::set<std::vector<int64_t>> later;
  std::vector<bool> is_last(rows);
  for (size_t row = rows; row--;) {
    std::vector<int64_t> key;
    for (const Column* part : parts) key.push_back((*part)[row]);
    is_last[row] = std::count(key.begin(), key.end(), kNull) || later.insert(key).second;
  }
  keep_if([&](size_t row) { return is_last[row]; });
}

size_t Table::bytes() const {
  size_t total = 0;
  for (const Column& column : columns) total += column.bytes();
  return total;
}

Table& Batch::operator[](std::string_view frame) {
  if (auto found = tables.find(frame); found != tables.end()) return found->second;
  const FrameSpec& spec = schema::frame(frame);
  return tables.try_emplace(spec.name, spec).first->second;
}

const Table* Batch::find(std::string_view frame) const {
  auto found = tables.find(frame);
  return found == tables.end() || !found->second.rows ? nullptr : &found->second;
}

void Batch::add(const Table& table) {
  if (table.rows) (*this)[table.spec->name].append(table);
}

void Batch::add(Table&& table) {
  if (!table.rows || find(table.spec->name)) return add(table);
  tables.insert_or_assign(table.spec->name, std::move(table));
}

void Batch::add(const Batch& other) {
  for (const auto& [name, table] : other.tables) add(table);
}

size_t Batch::rows() const {
  size_t total = 0;
  for (const auto& [name, table] : tables) total += table.rows;
  return total;
}

size_t Batch::bytes() const {
  size_t total = 0;
  for (const auto& [name, table] : tables) total += table.bytes();
  return total;
}

TimeSpan time_span(const Table& table, TimeSpan span) {
  for (const std::string& name : table.spec->times) {
    for (int64_t time : table[name].values) {
      if (time != kNull) span = {std::min(span.start, time), std::max(span.end, time)};
    }
  }
  return span;
}

std::string as_utf8(std::string_view bytes) {
  std::string text;
  while (!bytes.empty()) {
    size_t count = character_bytes(bytes);
    text += count ? bytes.substr(0, count) : "\xEF\xBF\xBD";
    bytes.remove_prefix(std::max<size_t>(count, 1));
  }
  return text;
}

}  // namespace cudaviz
