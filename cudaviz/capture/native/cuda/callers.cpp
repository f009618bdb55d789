#include "cuda/callers.h"

#include <link.h>
#include <unwind.h>

#include <algorithm>
#include <unordered_map>
#include <vector>

#include "core/process.h"

namespace cudaviz::callers {
namespace {

struct State {
  LeafMutex mutex;
  std::vector<Caller> known;
  // By return address. It is empty for a library that only passes the call on.
  std::unordered_map<uintptr_t, std::string> paths;
};
State& state = *new State;
std::atomic<bool> has_any{false};

// Quicker than dladdr, which also searches the library's symbols.
std::string path_around(uintptr_t address) {
  std::pair<uintptr_t, std::string> search{address, "?"};
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* data) {
        auto& [address, path] = *static_cast<std::pair<uintptr_t, std::string>*>(data);
        for (auto* part = library->dlpi_phdr; part < library->dlpi_phdr + library->dlpi_phnum;
             ++part) {
          uintptr_t offset = address - library->dlpi_addr - part->p_vaddr;
          if (part->p_type != PT_LOAD || offset >= part->p_memsz) continue;
          if (*library->dlpi_name) path = library->dlpi_name;
          return 1;
        }
        return 0;
      },
      &search);
  return search.second;
}

bool passes_calls_on(const std::string& path) {
  static const auto& ours = *new std::string(path_around(reinterpret_cast<uintptr_t>(&add)));
  std::string_view name = std::string_view(path).substr(path.rfind('/') + 1);
  auto starts_with = [&](std::string_view start) { return name.rfind(start, 0) == 0; };
  return path == ours || starts_with("libcuda.") || starts_with("libcudart") ||
         starts_with("libcupti");
}

std::string caller_at(uintptr_t address) {
  {
    std::lock_guard lock(state.mutex);
    if (auto found = state.paths.find(address); found != state.paths.end()) return found->second;
  }
  std::string path = path_around(address);
  if (passes_calls_on(path)) path.clear();
  std::lock_guard lock(state.mutex);
  return state.paths[address] = path;
}

}  // namespace

void add(Caller caller) {
  std::lock_guard lock(state.mutex);
  state.known.push_back(std::move(caller));
  has_any = true;
}

void forget(Pool pool) {
  std::lock_guard lock(state.mutex);
  auto& known = state.known;
  auto is_pools = [&](const Caller& caller) { return caller.pool == pool; };
  known.erase(std::remove_if(known.begin(), known.end(), is_pools), known.end());
  has_any = !known.empty();
}

std::optional<Caller> of_this_call(bool is_host) {
  if (!has_any) return std::nullopt;
  std::string path;
  _Unwind_Backtrace(
      [](_Unwind_Context* frame, void* data) {
        auto& path = *static_cast<std::string*>(data);
        path = caller_at(_Unwind_GetIP(frame));
        return path.empty() ? _URC_NO_REASON : _URC_END_OF_STACK;
      },
      &path);
  std::lock_guard lock(state.mutex);
  for (const Caller& caller : state.known) {
    if (caller.is_host == is_host && path.find(caller.library) != path.npos) return caller;
  }
  return std::nullopt;
}

}  // namespace cudaviz::callers
