#include "core/stacks.h"

#include <sys/prctl.h>

#include <cstring>
#include <unordered_map>

#include "core/journal.h"
#include "core/python_frames.h"

namespace cudaviz::stacks {
namespace {

constexpr size_t kThreadCachePairs = 256;
constexpr size_t kMaxSharedCacheSize = 1 << 16, kMaxSampledCacheSize = 1 << 14;
constexpr size_t kBytesANode = 128;

struct Code {
  bool inside_cudaviz, is_left_out, is_users, is_string, runs_cells;
  // 0 until a node needs them.
  uint32_t file = 0, function = 0;
};

struct Node {
  uint32_t parent, file, function;
  int line, function_line;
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
  Folders folders;
  TextTable texts;
  std::unordered_map<PyCodeObject*, Code> codes;
  std::unordered_map<Node, uint32_t, NodeHash> ids;
  std::vector<Node> nodes;
  std::unordered_map<uint64_t, Stack> by_hash;
  std::unordered_map<uint64_t, Sampled> sampled_by_hash;
  std::unordered_map<const Loan*, Stack> loans;
  size_t taken = 0;
};

LeafMutex& mutex = *new LeafMutex;
Tables& tables = *new Tables;

// Caches are keyed by a hash of code addresses, which are reused once a code object dies. Every
// hash starts from this, so raising it forgets them all.
std::atomic<uint64_t> epoch{1};
destructor plain_code_dealloc;

// The stack that all loans are of, if any: its instruction, above its id.
std::atomic<uint64_t> lent{0};

void update_lent() {
  uint64_t shared = 0;
  for (auto [loan, stack] : tables.loans) {
    uint64_t own = static_cast<uint64_t>(stack.instruction) << 32 | stack.id;
    if (shared && own != shared) return lent.store(0);
    shared = own;
  }
  lent = shared;
}

bool is_autograd_thread() {
  thread_local const bool is_one = [] {
    char name[16] = {};
    prctl(PR_GET_NAME, name);
    return !std::strncmp(name, "pt_autograd", 11);
  }();
  return is_one;
}

struct CacheEntry {
  uint64_t hash;
  Stack stack;
};
struct ThreadCache {
  // IPython compiles a cell's statement to run it once. So while that code lives, it stands for the
  // dozens of frames around it, and a walk can end there.
  PyCodeObject* cell;
  uint64_t epoch_of_cell;
  // The last walk's. Most are still there, and fetching them all at once spares a cache miss each.
  size_t depth;
  _PyInterpreterFrame* frames[3 * kMaxStackDepth];
  // In pairs, or two stacks of one loop would often push each other out.
  CacheEntry entries[kThreadCachePairs][2];
};
thread_local ThreadCache thread_cache;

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

bool starts_with_any(const std::string& file, const std::vector<std::string>& prefixes) {
  return std::any_of(prefixes.begin(), prefixes.end(),
                     [&](const std::string& prefix) { return file.rfind(prefix, 0) == 0; });
}

// torch.compile keeps a module in a folder that is named after a part of its hash.
bool is_compiled_module(const std::string& file) {
  constexpr size_t kLength = std::string_view("/ab/c.py").size() + 51;
  std::string_view end =
      std::string_view(file).substr(file.size() - std::min(file.size(), kLength));
  return end.size() == kLength && end[0] == '/' && end.substr(3, 2) == "/c" &&
         end.substr(1, 2) == end.substr(5, 2);
}

// Such as /usr/lib64/python3.13t/.
bool is_in_a_python(const std::string& file) {
  for (std::string_view folder : {"/lib/python", "/lib64/python"}) {
    size_t at = file.find(folder);
    if (at == file.npos || !std::isdigit(file[at += folder.size()])) continue;
    if (file[std::min(file.find_first_not_of("0123456789.t", at), file.size())] == '/') return true;
  }
  return false;
}

// As looks_like_user_file in trace/stacks.py, and with what is known of this process's folders.
bool is_users_file(const std::string& file) {
  std::string folders = "/" + file.substr(0, file.rfind('/') + 1);
  auto has = [&](const char* part) { return folders.find(part) != folders.npos; };
  if (starts_with_any(file, tables.folders.users)) return true;
  return !(starts_with_any(file, tables.folders.libraries) || has("/site-packages/") ||
           has("/dist-packages/") || has("/torchinductor_") || is_in_a_python(file) ||
           is_compiled_module(file));
}

Code& describe(PyCodeObject* code) {
  auto [entry, is_new] = tables.codes.try_emplace(code);
  if (is_new) {
    const Folders& folders = tables.folders;
    std::string file = to_utf8(code->co_filename);
    bool is_ours = file.rfind(folders.package, 0) == 0 && !starts_with_any(file, folders.callers);
    bool is_string = file == "<string>";
    entry->second = {
        is_ours && !starts_with_any(file, folders.go_betweens), is_ours,
        is_string ? !names_generated_code(to_utf8(code->co_name)) : is_users_file(file), is_string,
        file.find("/IPython/core/interactiveshell.py") != file.npos &&
            to_utf8(code->co_name) == "run_code"};
  }
  return entry->second;
}

// The larger of the two halves of the table, nodes and texts, as a share of its room.
double fullness() {
  size_t bytes = std::max(tables.nodes.size() * kBytesANode, tables.texts.bytes());
  return static_cast<double>(bytes) / static_cast<double>(table_limit_bytes / 2);
}

// 0 if the frame is new, and the table is fuller than `most_fullness`.
uint32_t intern(uint32_t parent, PyCodeObject* code, int offset, double most_fullness = 1) {
  Code& described = describe(code);
  bool has_room = fullness() <= most_fullness;
  if (has_room && !described.function) {
    described.file = tables.texts.intern(to_utf8(code->co_filename), SIZE_MAX);
    described.function = tables.texts.intern(to_utf8(code->co_name), SIZE_MAX);
  }
  Node node{parent, described.file, described.function, PyCode_Addr2Line(code, offset),
            code->co_firstlineno};
  if (auto found = tables.ids.find(node); found != tables.ids.end()) return found->second;
  if (!has_room) return 0;
  tables.nodes.push_back(node);
  return tables.ids[node] = static_cast<uint32_t>(tables.nodes.size());
}

using Frames = std::pair<PyCodeObject*, int>[kMaxStackDepth];

void note_innermost_cell(const Frames& frames, size_t depth) {
  for (size_t at = 0; at + 1 < depth; ++at) {
    PyCodeObject* code = frames[at].first;
    // One that awaits is resumed from elsewhere, and `run_code` calls ordinary functions too.
    bool is_statement = !(code->co_flags & (CO_OPTIMIZED | CO_COROUTINE));
    if (!is_statement || !describe(frames[at + 1].first).runs_cells) continue;
    // So that its death raises the epoch.
    describe(code);
    thread_cache.cell = code;
    thread_cache.epoch_of_cell = epoch;
    return;
  }
}

[[gnu::cold]] Stack look_up(uint64_t hash, OwnWork own_work, uint64_t borrowed) {
  Frames frames;
  size_t depth = 0;
  walk_frames([&](PyCodeObject* code, int offset) {
    frames[depth++] = {code, offset};
    return depth < kMaxStackDepth;
  });

  std::lock_guard lock(mutex);
  note_innermost_cell(frames, depth);
  if (auto found = tables.by_hash.find(hash); found != tables.by_hash.end()) return found->second;
  Stack stack{0, false, kUnknown};
  for (size_t i = 0; i < depth; ++i) {
    stack.inside_cudaviz |= describe(frames[i].first).inside_cudaviz;
  }
  if (stack.inside_cudaviz && own_work == OwnWork::skipped) depth = 0;
  // The recording may have begun anew since the loan was read.
  if (borrowed && borrowed == lent) {
    stack.id = static_cast<uint32_t>(borrowed);
    stack.instruction = static_cast<int32_t>(borrowed >> 32);
  }
  bool is_in_library = stack.instruction != kUnknown;
  while (depth--) {
    auto [code, offset] = frames[depth];
    const Code& described = describe(code);
    if (described.is_left_out) continue;
    // Code that a library made from a string is the library's.
    if (described.is_users && !(described.is_string && is_in_library)) {
      stack.instruction = offset;
      is_in_library = false;
    } else {
      is_in_library = stack.instruction != kUnknown;
    }
    stack.id = intern(stack.id, code, offset);
    // Half a stack would blame an outer line, so it is all or nothing.
    if (!stack.id) {
      tables_overflowed = true;
      break;
    }
  }
  if (tables.by_hash.size() >= kMaxSharedCacheSize) tables.by_hash.clear();
  return tables.by_hash[hash] = stack;
}

using Copies = std::vector<_PyInterpreterFrame>;

uint64_t hash_of(Copies& frames) {
  uint64_t hash = epoch.load(std::memory_order_relaxed) * kMixer;
  for (auto& frame : frames) {
    hash = mix(hash, reinterpret_cast<uintptr_t>(code_of(&frame)) + offset_of(&frame));
  }
  return hash;
}

bool is_users(_PyInterpreterFrame* frame) { return describe(code_of(frame)).is_users; }

// Outermost first.
using Path = std::vector<_PyInterpreterFrame*>;

// Each look into a recursion would be a new stack. So a third call of a user's function takes the
// place of the second, and of all between them.
Path without_recursion(Copies& frames) {
  Path path;
  for (auto frame = frames.rbegin(); frame != frames.rend(); ++frame) {
    if (_PyFrame_IsIncomplete(&*frame)) continue;
    if (is_users(&*frame)) {
      int calls = 0;
      auto is_second = [&](auto* at) { return code_of(at) == code_of(&*frame) && ++calls == 2; };
      path.erase(std::find_if(path.begin(), path.end(), is_second), path.end());
    }
    path.push_back(&*frame);
  }
  return path;
}

// An import alone has thousands of distinct stacks, which must not cost launches their lines. So as
// the table fills, a sample loses a library's deeper frames, and then all but the user's line.
Sampled intern_sample(Copies& frames, bool is_main) {
  constexpr double kFullForDetail = 0.4, kFullForStacks = 0.7, kFullForLines = 0.8;
  constexpr ptrdiff_t kTellingFrames = 4, kMostLibraryFrames = 64;
  Path path = without_recursion(frames);
  auto below = std::find_if(path.rbegin(), path.rend(), is_users).base();
  Sampled sampled{0, below != path.begin()};
  if (!sampled.is_users && !is_main) return sampled;
  auto extend = [&](_PyInterpreterFrame* frame, double most_fullness) {
    uint32_t id = intern(sampled.id, code_of(frame), offset_of(frame), most_fullness);
    if (id) sampled.id = id;
    return id != 0;
  };
  auto frame = below - std::min<ptrdiff_t>(below - path.begin(), kMaxStackDepth);
  while (frame != below && extend(*frame, kFullForStacks)) ++frame;
  if (frame != below) {
    sampled.id = 0;
    if (!extend(below[-1], kFullForLines)) tables_overflowed = true;
    return sampled;
  }
  for (; frame != path.end() && frame - below < kMostLibraryFrames; ++frame) {
    if (!extend(*frame, frame - below < kTellingFrames ? kFullForStacks : kFullForDetail)) break;
  }
  return sampled;
}

void reset(Tables fresh) {
  std::lock_guard lock(mutex);
  tables = std::move(fresh);
  lent = 0;
  ++epoch;
}

}  // namespace

bool names_generated_code(const std::string& function) {
  return starts_with_any(function, {"__", "<lambda>"});
}

HOT Stack current(OwnWork own_work) {
  uint64_t now = epoch.load(std::memory_order_relaxed);
  uint64_t hash = (2 * now + (own_work == OwnWork::kept)) * kMixer;
  uint64_t borrowed = lent.load(std::memory_order_relaxed);
  if (borrowed && !is_autograd_thread()) borrowed = 0;
  if (borrowed) hash = mix(hash, borrowed);
  ++this_thread().stacks_taken;
  // An instruction's address tells its code too, so no code object is read. Shims count here.
  ThreadCache& own = located(thread_cache);
  for (size_t at = 0; at < own.depth; ++at) {
    __builtin_prefetch(&own.frames[at]->previous);
    __builtin_prefetch(&instruction_field(own.frames[at]));
  }
  size_t depth = 0;
  PyCodeObject* cell = own.epoch_of_cell == now ? own.cell : nullptr;
  for (auto* frame = innermost_frame(); frame && depth < std::size(own.frames);
       frame = frame->previous) {
    own.frames[depth++] = frame;
    hash = mix(hash, instruction_of(frame));
    if (cell && code_of(frame) == cell) break;
  }
  own.depth = depth;
  auto& [newer, older] = own.entries[(hash >> 40) % kThreadCachePairs];
  if (newer.hash == hash) return newer.stack;
  if (older.hash == hash) return older.stack;
  older = std::exchange(newer, {hash, look_up(hash, own_work, borrowed)});
  return newer.stack;
}

Loan::Loan() {
  // A checkpoint runs a backward pass inside another.
  if (is_autograd_thread()) return;
  Stack stack = current();
  std::lock_guard lock(mutex);
  tables.loans[this] = stack;
  update_lent();
}

Loan::~Loan() {
  std::lock_guard lock(mutex);
  tables.loans.erase(this);
  update_lent();
}

std::optional<Sampled> of_thread(Peeker& memory, const PyThreadState* thread, bool is_main) {
  Copies frames;
  if (!copy_frames(memory, thread, frames)) return std::nullopt;
  std::lock_guard lock(mutex);
  auto& cache = tables.sampled_by_hash;
  if (auto found = cache.find(hash_of(frames) + is_main); found != cache.end()) {
    return found->second;
  }
  // Again, since no code object that a frame has from now on can die while the lock is held.
  if (!copy_frames(memory, thread, frames)) return std::nullopt;
  for (auto& frame : frames) {
    if (!is_sound(memory, &frame)) return std::nullopt;
  }
  // So that the death of any of them empties the cache.
  for (auto& frame : frames) describe(code_of(&frame));
  if (cache.size() >= kMaxSampledCacheSize) cache.clear();
  return cache[hash_of(frames) + is_main] = intern_sample(frames, is_main);
}

void add_user_folder(std::string folder) {
  std::lock_guard lock(mutex);
  for (auto& [code, described] : tables.codes) {
    described.is_users |= to_utf8(code->co_filename).rfind(folder, 0) == 0;
  }
  tables.folders.users.push_back(std::move(folder));
  ++epoch;
}

void start(Folders folders) {
  Tables fresh;
  fresh.folders = std::move(folders);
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
  std::unordered_map<uint32_t, bool> is_users;
  std::lock_guard lock(mutex);
  for (; tables.taken < tables.nodes.size(); ++tables.taken) {
    const Node& node = tables.nodes[tables.taken];
    const std::string& file = tables.texts.text(node.file);
    auto [known, is_new] = is_users.try_emplace(node.file);
    if (is_new) known->second = is_users_file(file);
    fresh.push_back({node.parent, file, tables.texts.text(node.function), node.line,
                     node.function_line, known->second});
  }
  return fresh;
}

size_t bytes() {
  std::lock_guard lock(mutex);
  return tables.texts.bytes() + tables.nodes.size() * kBytesANode;
}

}  // namespace cudaviz::stacks
