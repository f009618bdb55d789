#include "frames/arrow.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <future>

#include "core/process.h"

namespace cudaviz::arrow {
namespace {

constexpr size_t kHugePageBytes = 2 << 20, kRowsWorthAThread = 25'000, kMostThreads = 4;

size_t bitmap_bytes(size_t bits) { return (bits + 63) / 64 * 8; }

size_t value_bytes(ColumnType type, size_t rows) {
  if (type == ColumnType::flag) return bitmap_bytes(rows);
  return type == ColumnType::int64 ? 8 * rows : (rows + 1) / 2 * 8;
}

void set_bits(char* bits, size_t first, size_t count) {
  size_t bit = first, end = first + count;
  for (; bit < end && bit % 8; ++bit) bits[bit / 8] |= 1 << bit % 8;
  std::memset(bits + bit / 8, 0xFF, (end - bit) / 8);
  for (bit += (end - bit) / 8 * 8; bit < end; ++bit) bits[bit / 8] |= 1 << bit % 8;
}

// `text_at(row)` gives the bytes of each row, of which `item_bytes` make one item.
template <class TextAt>
std::pair<Buffer, Buffer> offsets_and_items(size_t rows, size_t item_bytes, TextAt text_at) {
  Buffer offsets((rows + 1) * sizeof(int32_t));
  auto* ends = reinterpret_cast<int32_t*>(offsets.data()) + 1;
  size_t bytes = 0;
  for (size_t row = 0; row < rows; ++row) {
    ends[row] = static_cast<int32_t>((bytes += text_at(row).size()) / item_bytes);
  }
  Buffer items(bytes);
  char* at = items.data();
  for (size_t row = 0; row < rows; ++row) at += text_at(row).copy(at, bytes);
  return {std::move(offsets), std::move(items)};
}

template <class... Buffers>
std::unique_ptr<Array> without_nulls(size_t length, Buffers... buffers) {
  auto array = std::make_unique<Array>();
  array->length = length;
  array->buffers.emplace_back();
  (array->buffers.push_back(std::move(buffers)), ...);
  return array;
}

// Takes a column's pieces in order. Texts are codes until the end.
class ColumnBuilder {
 public:
  ColumnBuilder(ColumnType type, size_t rows, Buffer& room)
      : type_(type),
        rows_(rows),
        validity_(room.split_off(bitmap_bytes(rows))),
        values_(room.split_off(value_bytes(type, rows))) {}

  void add(const Column& piece, size_t first) {
    if (type_ == ColumnType::int64) return fill<int64_t>(piece, first, [](int64_t v) { return v; });
    if (type_ == ColumnType::int32) return fill<int32_t>(piece, first, [](int64_t v) { return v; });
    if (type_ == ColumnType::flag) {
      return each_run(piece, first, [&](size_t row, size_t end) {
        for (; row < end; ++row) {
          values_.data()[(first + row) / 8] |= (piece.values[row] != 0) << (first + row) % 8;
        }
      });
    }
    std::vector<int64_t> codes;
    for (const std::string& text : piece.texts) codes.push_back(texts_.code_of(text));
    fill<int32_t>(piece, first, [&](int64_t code) { return codes[code]; });
  }

  Array finish() && {
    Array array{rows_, rows_ - known_, {}, {}};
    array.buffers.emplace_back();
    const std::vector<std::string>& texts = texts_.texts;
    if (type_ == ColumnType::text || type_ == ColumnType::ints) {
      size_t item_bytes = type_ == ColumnType::ints ? sizeof(int64_t) : 1;
      auto [offsets, items] = offsets_and_items(rows_, item_bytes, [&](size_t row) {
        bool is_known = validity_.data()[row / 8] >> row % 8 & 1;
        return is_known ? texts[reinterpret_cast<int32_t*>(values_.data())[row]]
                        : std::string_view();
      });
      array.buffers.push_back(std::move(offsets));
      if (size_t count = items.size() / item_bytes; type_ == ColumnType::ints) {
        array.child = without_nulls(count, std::move(items));
      } else {
        array.buffers.push_back(std::move(items));
      }
    } else {
      array.buffers.push_back(std::move(values_));
    }
    if (type_ == ColumnType::label) {
      auto [offsets, items] = offsets_and_items(
          texts.size(), 1, [&](size_t at) { return std::string_view(texts[at]); });
      array.child = without_nulls(texts.size(), std::move(offsets), std::move(items));
    }
    if (array.nulls) array.buffers[0] = std::move(validity_);
    return array;
  }

 private:
  // Calls `visit(row, end)` for each run of the piece's rows that has no null.
  template <class Visit>
  void each_run(const Column& piece, size_t first, Visit visit) {
    auto begin = piece.values.begin(), last = piece.values.end();
    // Only kNull has no bit but its sign, and this test of all at once is vectorised.
    uint64_t any_null = 0;
    for (uint64_t value : piece.values) any_null |= value & ~(value - 1);
    for (auto at = begin; at != last;) {
      at = std::find_if(at, last, [](int64_t value) { return value != kNull; });
      auto end = any_null >> 63 ? std::find(at, last, kNull) : last;
      visit(at - begin, end - begin);
      set_bits(validity_.data(), first + (at - begin), end - at);
      known_ += end - at;
      at = end;
    }
  }

  template <class Value, class Convert>
  void fill(const Column& piece, size_t first, Convert convert) {
    Value* values = reinterpret_cast<Value*>(values_.data()) + first;
    each_run(piece, first, [&](size_t row, size_t end) {
      std::transform(piece.values.data() + row, piece.values.data() + end, values + row, convert);
    });
  }

  ColumnType type_;
  size_t rows_, known_ = 0;
  Buffer validity_, values_;
  Column texts_;
};

// Builds the columns from `first` to before `end`.
class FrameBuilder {
 public:
  FrameBuilder(const FrameSpec& spec, size_t rows, size_t first, size_t end) : first_(first) {
    size_t bytes = 0;
    for (size_t at = first; at < end; ++at) {
      bytes += bitmap_bytes(rows) + value_bytes(spec.columns[at].type, rows);
    }
    Buffer room(bytes);
    for (size_t at = first; at < end; ++at)
      columns_.emplace_back(spec.columns[at].type, rows, room);
  }

  void add(const Table& piece) {
    for (size_t at = 0; at < columns_.size(); ++at)
      columns_[at].add(piece.columns[first_ + at], rows_);
    rows_ += piece.rows;
  }

  std::vector<Array> finish() && {
    std::vector<Array> arrays;
    for (ColumnBuilder& column : columns_) arrays.push_back(std::move(column).finish());
    return arrays;
  }

 private:
  std::vector<ColumnBuilder> columns_;
  size_t first_, rows_ = 0;
};

std::vector<Array> build(const FrameSpec& spec, const Rows::Parts& parts, size_t first,
                         size_t end) {
  FrameBuilder builder(spec, parts.rows, first, end);
  Table unpacked(spec);
  for (const PackedTable* part : parts.packed) {
    part->unpack(unpacked, first, end);
    builder.add(unpacked);
  }
  if (parts.newest) builder.add(*parts.newest);
  return std::move(builder).finish();
}

}  // namespace

Buffer::Buffer(size_t size) : size_(size) {
  if (size < 2 * kHugePageBytes) {
    allocation_.reset(std::calloc(size + 1, 1), std::free);
  } else if (void* pages =
                 mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
             pages != MAP_FAILED) {
    madvise(pages, size, MADV_HUGEPAGE);
    allocation_.reset(pages, [size](void* own) { munmap(own, size); });
  }
  if (!allocation_) throw std::bad_alloc();
  data_ = static_cast<char*>(allocation_.get());
}

Buffer Buffer::split_off(size_t size) {
  Buffer first = *this;
  first.size_ = size;
  data_ += size;
  size_ -= size;
  return first;
}

Frame frame_of(const Table& table) { return frame_of(*table.spec, {{}, &table, table.rows}); }

Frame frame_of(const FrameSpec& spec, const Rows::Parts& parts) {
  // Most of the time goes to touching new memory, which several cores do as quickly as one.
  size_t threads = std::clamp<size_t>(parts.rows / kRowsWorthAThread, 1, kMostThreads);
  std::vector<std::future<std::vector<Array>>> building;
  for (size_t at = 0, columns = spec.columns.size(); at < threads; ++at) {
    SignalsBlocked for_the_thread;
    auto how = at ? std::launch::async | std::launch::deferred : std::launch::deferred;
    building.push_back(std::async(how, build, std::cref(spec), std::cref(parts),
                                  columns * at / threads, columns * (at + 1) / threads));
  }
  Frame frame{&spec, parts.rows, {}};
  for (auto& arrays : building) {
    for (Array& array : arrays.get()) frame.columns.push_back(std::move(array));
  }
  return frame;
}

}  // namespace cudaviz::arrow
