#include "core/array_types.h"

#include <algorithm>
#include <string>

#include "core/journal.h"

namespace cudaviz::array_types {
namespace {

// The start of PyArray_Descr, which is the same in NumPy 1 and 2.
struct Dtype {
  PyObject_HEAD PyTypeObject* scalar_type;
  char kind;
};

struct Cached {
  uint64_t hash;
  uint32_t id;
};
constexpr size_t kCacheSize = 1024;
thread_local Cached cache[kCacheSize];

// Shapes that never repeat must leave room for kernels' names, and small ones for large ones.
constexpr size_t kPartsOfTheTable = 8, kPartsOfTheTableForSmall = 32;
struct Room {
  std::atomic<uint64_t> recording;
  std::atomic<size_t> used_bytes;
} room;

uint32_t id_of(const std::string& text, bool is_small) {
  if (uint32_t id = names::find(text)) return id;
  if (uint64_t now = recording_number; room.recording.exchange(now) != now) room.used_bytes = 0;
  if (room.used_bytes >
      table_limit_bytes / (is_small ? kPartsOfTheTableForSmall : kPartsOfTheTable)) {
    if (!is_small) tables_overflowed = true;
    return 0;
  }
  room.used_bytes += text.size() + TextTable::kBytesAnEntry;
  return names::intern(text);
}

// `str(dtype)` would run Python.
std::string name_of(const Dtype& dtype, int64_t item_bytes) {
  std::string bits = std::to_string(8 * item_bytes);
  switch (dtype.kind) {
    case 'b':
      return "bool";
    case 'i':
      return "int" + bits;
    case 'u':
      return "uint" + bits;
    default:
      std::string name = dtype.scalar_type->tp_name;
      return name.substr(name.rfind('.') + 1);
  }
}

// `name_of(item_bytes)` gives the dtype that `kind` stands for.
template <class Name>
HOT uint32_t intern_as(const Py_ssize_t* shape, size_t axes, uint64_t kind, int64_t bytes,
                       Name name_of) {
  // The bytes of an empty array do not tell the size of an item.
  if (std::count(shape, shape + axes, 0)) return 0;
  uint64_t hash = mix(mix(recording_number * kMixer, kind), bytes);
  for (size_t axis = 0; axis < axes; ++axis) hash = mix(hash, shape[axis]);
  Cached& cached = located(cache)[(hash >> 40) % kCacheSize];
  if (cached.hash == hash) return cached.id;
  std::string text = "(";
  int64_t item_bytes = bytes;
  for (size_t axis = 0; axis < axes; ++axis) {
    text += (axis ? ", " : "") + std::to_string(shape[axis]);
    item_bytes /= shape[axis];
  }
  text += (axes == 1 ? ",) " : ") ") + name_of(item_bytes);
  cached = {hash, id_of(text, bytes < kSmallestOperandBytes)};
  return cached.id;
}

}  // namespace

HOT uint32_t intern(const Py_ssize_t* shape, size_t axes, PyObject* dtype, int64_t bytes) {
  const Dtype& described = *reinterpret_cast<Dtype*>(dtype);
  return intern_as(shape, axes, reinterpret_cast<uintptr_t>(described.scalar_type), bytes,
                   [&](int64_t item_bytes) { return name_of(described, item_bytes); });
}

uint32_t intern(const Py_ssize_t* shape, size_t axes, std::string_view dtype, int64_t bytes) {
  return intern_as(shape, axes, std::hash<std::string_view>{}(dtype), bytes,
                   [&](int64_t) { return std::string(dtype); });
}

}  // namespace cudaviz::array_types
