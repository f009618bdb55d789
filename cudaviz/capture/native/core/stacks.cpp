#include "core/stacks.h"

#include "core/python_frames.h"
// Python.h must come before the standard headers.
#include <unordered_map>

#include "core/journal.h"

namespace cudaviz::stacks {
namespace {

constexpr int kMaxDepth = 256;
constexpr size_t kThreadCacheSize = 256;
constexpr size_t kMaxSharedCacheSize = 1 << 16;
constexpr size_t kBytesANode = 128;
constexpr uint64_t kMixer = 0x9E3779B97F4A7C15;

uint64_t mix(uint64_t hash, uint64_t value) { return (hash ^ (hash >> 29) ^ value) * kMixer; }

struct Code {
  uint32_t file, function;
  bool inside_cudaviz;
};

struct Node {
  uint32_t parent, file, function;
  int line;
  bool operator==(const Node& other) const {
    return parent == other.parent && file == other.file && function == other.function &&
           line == other.line;
  }
};

struct NodeHash {
  size_t operator()(const Node& node) const {
    return mix(mix(mix(node.parent * kMixer, node.file), node.function), node.line);
  }
};

struct Tables {
  std::string package, callers;
  TextTable texts;
  std::unordered_map<PyCodeObject*, Code> codes;
  std::unordered_map<Node, uint32_t, NodeHash> ids;
  std::vector<Node> nodes;
  std::unordered_map<uint64_t, Stack> by_hash;
  size_t taken = 0;
};

LeafMutex& mutex = *new LeafMutex;
Tables& tables = *new Tables;

// Caches are keyed by a hash of code addresses, which are reused once a code object dies. Every
// hash starts from this, so raising it forgets them all.
std::atomic<uint64_t> epoch{1};
destructor plain_code_dealloc;

struct CacheEntry {
  uint64_t hash;
  Stack stack;
};
thread_local CacheEntry thread_cache[kThreadCacheSize];

void on_code_dealloc(PyObject* code) {
  {
    std::lock_guard lock(mutex);
    if (tables.codes.erase(reinterpret_cast<PyCodeObject*>(code))) ++epoch;
  }
  plain_code_dealloc(code);
}

// PyUnicode_AsUTF8 may allocate, which needs the GIL.
std::string to_utf8(PyObject* text) {
  std::string bytes;
  for (Py_ssize_t i = 0; i < PyUnicode_GET_LENGTH(text); ++i) {
    Py_UCS4 point = PyUnicode_READ_CHAR(text, i);
    int trailing = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
    static constexpr unsigned char kLead[] = {0x00, 0xC0, 0xE0, 0xF0};
    bytes += static_cast<char>(kLead[trailing] | point >> (6 * trailing));
    while (trailing--) bytes += static_cast<char>(0x80 | ((point >> (6 * trailing)) & 0x3F));
  }
  return bytes;
}

const Code& describe(PyCodeObject* code) {
  auto [entry, is_new] = tables.codes.try_emplace(code);
  if (is_new) {
    std::string file = to_utf8(code->co_filename);
    entry->second = {
        tables.texts.intern(file, table_limit_bytes / 2),
        tables.texts.intern(to_utf8(code->co_name), table_limit_bytes / 2),
        file.rfind(tables.package, 0) == 0 && file.rfind(tables.callers, 0) != 0 &&
            file != tables.package + "__main__.py",
    };
  }
  return entry->second;
}

uint32_t intern(const Node& node) {
  if (auto found = tables.ids.find(node); found != tables.ids.end()) return found->second;
  if (!node.file || !node.function || tables.nodes.size() * kBytesANode > table_limit_bytes / 2) {
    tables_overflowed = true;
    return 0;
  }
  tables.nodes.push_back(node);
  return tables.ids[node] = static_cast<uint32_t>(tables.nodes.size());
}

Stack look_up(uint64_t hash) {
  std::pair<PyCodeObject*, int> frames[kMaxDepth];
  int depth = 0;
  walk_frames([&](PyCodeObject* code, int offset) {
    frames[depth++] = {code, offset};
    return depth < kMaxDepth;
  });

  std::lock_guard lock(mutex);
  if (auto found = tables.by_hash.find(hash); found != tables.by_hash.end()) return found->second;
  Stack stack{0, false};
  bool whole = true;
  while (depth--) {
    auto [code, offset] = frames[depth];
    const Code& described = describe(code);
    stack.inside_cudaviz |= described.inside_cudaviz;
    // Half a stack would blame an outer line, so it is all or nothing.
    if (!whole || described.inside_cudaviz) continue;
    stack.id =
        intern({stack.id, described.file, described.function, PyCode_Addr2Line(code, offset)});
    whole = stack.id != 0;
  }
  if (tables.by_hash.size() >= kMaxSharedCacheSize) tables.by_hash.clear();
  return tables.by_hash[hash] = stack;
}

void reset(Tables fresh) {
  std::lock_guard lock(mutex);
  tables = std::move(fresh);
  ++epoch;
}

}  // namespace

Stack current() {
  uint64_t hash = epoch.load(std::memory_order_relaxed) * kMixer;
  int depth = 0;
  walk_frames([&](PyCodeObject* code, int offset) {
    hash = mix(hash, reinterpret_cast<uintptr_t>(code) + offset);
    return ++depth < kMaxDepth;
  });
  CacheEntry& entry = thread_cache[(hash >> 40) % kThreadCacheSize];
  if (entry.hash != hash) entry = {hash, look_up(hash)};
  return entry.stack;
}

void start(std::string package, std::string callers) {
  Tables fresh;
  fresh.package = std::move(package);
  fresh.callers = std::move(callers);
  reset(std::move(fresh));
  if (!plain_code_dealloc) {
    plain_code_dealloc = PyCode_Type.tp_dealloc;
    PyCode_Type.tp_dealloc = on_code_dealloc;
  }
}

void stop() {
  // If another tool has since wrapped the slot, it still calls through ours.
  if (PyCode_Type.tp_dealloc == on_code_dealloc) {
    PyCode_Type.tp_dealloc = plain_code_dealloc;
    plain_code_dealloc = nullptr;
  }
  reset({});
}

std::vector<Frame> take_new() {
  std::vector<Frame> fresh;
  std::lock_guard lock(mutex);
  for (; tables.taken < tables.nodes.size(); ++tables.taken) {
    const Node& node = tables.nodes[tables.taken];
    fresh.push_back(
        {node.parent, tables.texts.text(node.file), tables.texts.text(node.function), node.line});
  }
  return fresh;
}

size_t bytes() {
  std::lock_guard lock(mutex);
  return tables.texts.bytes() + tables.nodes.size() * kBytesANode;
}

}  // namespace cudaviz::stacks
