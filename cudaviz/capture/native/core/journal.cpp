#include "core/journal.h"

#include <cxxabi.h>

#include <cstdlib>

namespace cudaviz {

Journal<CallRecord>& calls = *new Journal<CallRecord>;
Journal<ActivityRecord>& activities = *new Journal<ActivityRecord>;
Journal<ResourceRecord>& resources = *new Journal<ResourceRecord>;
Journal<RangeRecord>& ranges = *new Journal<RangeRecord>;
Journal<RefusalRecord>& refusals = *new Journal<RefusalRecord>;
Journal<FunctionRecord>& new_functions = *new Journal<FunctionRecord>;
Journal<RefusedLaunchRecord>& refused_launches = *new Journal<RefusedLaunchRecord>;

std::atomic<size_t> table_limit_bytes{SIZE_MAX};
std::atomic<bool> tables_overflowed{false};

uint32_t TextTable::find(std::string_view text) const {
  auto found = ids_.find(text);
  return found == ids_.end() ? 0 : found->second;
}

uint32_t TextTable::intern(std::string_view text, size_t max_bytes) {
  if (uint32_t id = find(text)) return id;
  if (bytes_ + text.size() + kBytesAnEntry > max_bytes) {
    tables_overflowed = true;
    return 0;
  }
  bytes_ += text.size() + kBytesAnEntry;
  const std::string& kept = texts_.emplace_back(text);
  return ids_[kept] = static_cast<uint32_t>(texts_.size());
}

namespace names {
namespace {

struct State {
  LeafMutex mutex;
  TextTable table;
  uint32_t taken = 0;
};
State& state = *new State;

}  // namespace

std::string demangled(std::string name) {
  if (name.rfind("_Z", 0) != 0) return name;
  if (char* readable = abi::__cxa_demangle(name.c_str(), nullptr, nullptr, nullptr)) {
    name = readable;
    std::free(readable);
  }
  return name;
}

uint32_t find(std::string_view name) {
  std::lock_guard lock(state.mutex);
  return state.table.find(name);
}

uint32_t intern(std::string_view name) {
  std::lock_guard lock(state.mutex);
  return state.table.intern(name, table_limit_bytes);
}

std::vector<std::string> take_new() {
  std::vector<std::string> fresh;
  {
    std::lock_guard lock(state.mutex);
    while (state.taken < state.table.count()) fresh.push_back(state.table.text(++state.taken));
  }
  for (auto& name : fresh) name = demangled(name);
  return fresh;
}

void reset() {
  std::lock_guard lock(state.mutex);
  state.table = {};
  state.taken = 0;
}

size_t bytes() {
  std::lock_guard lock(state.mutex);
  return state.table.bytes();
}

}  // namespace names
}  // namespace cudaviz
