// Arrow's IPC messages are flatbuffers. Ours all have one shape, so each part is a plain struct.
#include <array>

#include "frames/arrow.h"

namespace cudaviz::arrow {
namespace {

constexpr uint32_t kContinuation = 0xFFFFFFFF;
constexpr uint8_t kDictionaryBatch = 2, kRecordBatch = 3;

// A table follows its vtable, which has its own size, the table's, and the place of each field.
// An offset counts from where it stands.
struct Message {
  uint32_t root = 16;
  uint16_t vtable[6] = {12, 24, 16, 18, 4, 8};
  int32_t back_to_vtable = 12;
  uint32_t header;
  int64_t body_bytes;
  int16_t version = 4;  // V5
  uint8_t header_type;
  uint8_t padding[5] = {};
};

struct DictionaryBatch {
  uint16_t vtable[4] = {8, 16, 8, 4};
  int32_t back_to_vtable = 8;
  uint32_t data = 12 + 16;
  int64_t id;
};

// Its nodes follow, then 4 bytes of padding, the count of its buffers, and those.
struct RecordBatch {
  uint16_t vtable[8] = {10, 20, 8, 4, 16};
  int32_t back_to_vtable = 16;
  uint32_t nodes = 16;
  int64_t length;
  uint32_t buffers;
  uint32_t node_count;
};

// A node is a length and a count of nulls, and a buffer is an offset and a size.
using Pair = std::array<int64_t, 2>;

template <class Value>
void put(std::string& stream, const Value* values, size_t count = 1) {
  stream.append(reinterpret_cast<const char*>(values), count * sizeof(Value));
}

class MessageWriter {
 public:
  void add(const Array& array) {
    nodes_.push_back({static_cast<int64_t>(array.length), static_cast<int64_t>(array.nulls)});
    for (const Buffer& buffer : array.buffers) {
      places_.push_back({body_bytes_, static_cast<int64_t>(buffer.size())});
      buffers_.push_back(&buffer);
      body_bytes_ += (buffer.size() + 7) / 8 * 8;
    }
  }

  void write(std::string& stream, size_t length, std::optional<int64_t> dictionary_id) const {
    Message message;
    message.header = 20 + (dictionary_id ? 8 : 16);
    message.header_type = dictionary_id ? kDictionaryBatch : kRecordBatch;
    message.body_bytes = body_bytes_;
    DictionaryBatch dictionary;
    dictionary.id = dictionary_id.value_or(0);
    RecordBatch batch;
    batch.length = static_cast<int64_t>(length);
    batch.node_count = nodes_.size();
    batch.buffers = 12 + nodes_.size() * sizeof(Pair);
    uint32_t before_places[] = {0, static_cast<uint32_t>(places_.size())};

    std::string metadata;
    put(metadata, &message);
    if (dictionary_id) put(metadata, &dictionary);
    put(metadata, &batch);
    put(metadata, nodes_.data(), nodes_.size());
    put(metadata, &before_places);
    put(metadata, places_.data(), places_.size());

    uint32_t prefix[] = {kContinuation, static_cast<uint32_t>(metadata.size())};
    stream.reserve(stream.size() + 2 * sizeof prefix + metadata.size() + body_bytes_);
    put(stream, &prefix);
    stream += metadata;
    for (const Buffer* buffer : buffers_) {
      stream.append(buffer->data(), buffer->size()).append(-buffer->size() % 8, '\0');
    }
  }

 private:
  std::vector<Pair> nodes_, places_;
  std::vector<const Buffer*> buffers_;
  int64_t body_bytes_ = 0;
};

}  // namespace

std::string stream_of(const Frame& frame) {
  std::string stream = frame.spec->arrow_schema;
  MessageWriter rows;
  // The schema numbers the dictionaries in the order of their columns.
  int64_t dictionaries = 0;
  for (size_t at = 0; at < frame.columns.size(); ++at) {
    const Array& column = frame.columns[at];
    rows.add(column);
    if (frame.spec->columns[at].type == ColumnType::ints) rows.add(*column.child);
    if (frame.spec->columns[at].type != ColumnType::label) continue;
    MessageWriter dictionary;
    dictionary.add(*column.child);
    dictionary.write(stream, column.child->length, dictionaries++);
  }
  rows.write(stream, frame.rows, std::nullopt);
  uint32_t end[] = {kContinuation, 0};
  put(stream, &end);
  return stream;
}

}  // namespace cudaviz::arrow
