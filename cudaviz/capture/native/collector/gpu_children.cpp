#include "collector/gpu_children.h"

#include <dirent.h>
#include <sys/wait.h>

#include <algorithm>
#include <sstream>

#include "core/files.h"
#include "core/process.h"
#include "cuda/libraries.h"

namespace cudaviz {
namespace {

constexpr int64_t kMillisecondNs = 1'000'000;
// A short task initialises the driver, makes a context and exits between two ordinary looks. So a
// process is watched for a while when it is new, and more closely once it has the driver.
constexpr int64_t kWatchNs = 10'000 * kMillisecondNs, kPeriodWhenNewNs = 25 * kMillisecondNs,
                  kPeriodWithDriverNs = 5 * kMillisecondNs;
// So many times as long as a look took must pass before the next.
constexpr int64_t kRestsALook = 1000, kRestsACloserLook = 10;
constexpr int64_t kLongestRestNs = 500 * kMillisecondNs;
// Among the fields of /proc/PID/stat that follow the name.
constexpr size_t kParentField = 1, kFlagsField = 6, kThreadsField = 17;
constexpr int64_t kForkedWithoutExec = 0x40;
// OWN_PROCESS in _cudaviz_child.py.
constexpr const char* kOwnProcess = "-Xcudaviz";

std::string proc_path(int32_t pid, const std::string& rest) {
  return "/proc/" + std::to_string(pid) + "/" + rest;
}

// In the folder's order, which for threads is the oldest first.
std::vector<std::string> numbered_entries(const std::string& folder) {
  std::vector<std::string> names;
  DIR* listing = opendir(folder.c_str());
  if (!listing) return names;
  while (const dirent* entry = readdir(listing)) {
    if (std::isdigit(entry->d_name[0])) names.emplace_back(entry->d_name);
  }
  closedir(listing);
  return names;
}

// Empty if the process has gone. Its name may hold anything.
std::vector<int64_t> status_of(int32_t pid) {
  std::string text = read_file(proc_path(pid, "stat"));
  std::istringstream words(text.substr(text.rfind(')') + 1));
  std::vector<int64_t> fields;
  for (std::string word; words >> word;) fields.push_back(std::atoll(word.c_str()));
  if (fields.size() <= kThreadsField) fields.clear();
  return fields;
}

std::string name_of_thread(int32_t pid, const std::string& thread) {
  return read_file(proc_path(pid, "task/" + thread + "/comm"));
}

// It comes with the driver's initialisation, which a mere `is_available()` causes too.
bool is_driver_thread(const std::string& name) {
  return name.size() > 5 && name.rfind("cuda", 0) == 0 &&
         name.find_first_not_of("0123456789abcdef", 4) == name.size() - 1;
}

bool has_child() {
  siginfo_t unused;
  return !waitid(P_ALL, 0, &unused, WEXITED | WNOHANG | WNOWAIT);
}

}  // namespace

std::vector<int32_t> ProcessTree::descendants() {
  if (found_.empty() && !has_child()) return {};
  std::map<int32_t, int32_t> earlier = std::exchange(parents_, {});
  std::multimap<int32_t, int32_t> children;
  for (const std::string& name : numbered_entries("/proc")) {
    int32_t pid = std::stoi(name);
    if (!earlier.count(pid)) {
      std::vector<int64_t> status = status_of(pid);
      earlier[pid] = status.empty() ? 0 : static_cast<int32_t>(status[kParentField]);
    }
    children.emplace(parents_[pid] = earlier[pid], pid);
  }
  std::vector<int32_t> family{getpid()};
  std::copy_if(found_.begin(), found_.end(), std::back_inserter(family),
               [&](int32_t pid) { return parents_.count(pid); });
  for (size_t at = 0; at < family.size(); ++at) {
    for (auto [child, end] = children.equal_range(family[at]); child != end; ++child) {
      if (!std::count(family.begin(), family.end(), child->second)) family.push_back(child->second);
    }
  }
  found_.assign(family.begin() + 1, family.end());
  return found_;
}

bool GpuChildren::Process::is_watched() const {
  return !has_context && steady_ns() < watched_until_ns;
}

void GpuChildren::Process::look_for_driver() {
  std::vector<int64_t> status = status_of(pid);
  if (status.empty()) {
    watched_until_ns = 0;
    return;
  }
  // Most likely a DataLoader's worker, which cannot use the GPU.
  if (status[kFlagsField] & kForkedWithoutExec && !thread_counts[1] && cuda_is_initialised()) {
    watched_until_ns = 0;
  }
  int64_t count = status[kThreadsField];
  bool is_steady = thread_counts[0] == count && thread_counts[1] == count;
  thread_counts[0] = std::exchange(thread_counts[1], count);
  if (is_steady) return;
  for (const std::string& thread : numbered_entries(proc_path(pid, "task"))) {
    if (!is_driver_thread(name_of_thread(pid, thread))) continue;
    driver_thread = thread;
    watched_until_ns = steady_ns() + kWatchNs;
    return;
  }
}

// The context's thread starts early, but is named only when the context is ready.
void GpuChildren::Process::look_for_context() {
  std::vector<std::string> threads = numbered_entries(proc_path(pid, "task"));
  auto after = std::find(threads.begin(), threads.end(), driver_thread);
  if (after == threads.end()) return driver_thread.clear();
  auto is_contexts = [&](auto& thread) {
    return name_of_thread(pid, thread) == "cuda-EvtHandlr\n";
  };
  has_context = std::any_of(after + 1, threads.end(), is_contexts) &&
                read_file(proc_path(pid, "cmdline")).find(kOwnProcess) == std::string::npos;
}

std::vector<int32_t> GpuChildren::look(bool at_all) {
  int64_t began_ns = steady_ns(), began_cpu_ns = clock_ns(CLOCK_THREAD_CPUTIME_ID);
  at_all |= began_ns >= due_ns_;
  if (!at_all && began_ns < closer_look_due_ns_) return {};
  if (at_all) {
    std::map<int32_t, Process> earlier = std::exchange(known_, {});
    for (int32_t pid : tree_.descendants()) {
      known_.emplace(pid, earlier.count(pid) ? earlier.at(pid) : Process{pid, began_ns + kWatchNs});
    }
  }
  std::vector<int32_t> seen;
  int64_t period_ns = INT64_MAX;
  for (auto& [pid, process] : known_) {
    if (!at_all && !process.is_watched()) continue;
    if (process.driver_thread.empty()) process.look_for_driver();
    if (!process.driver_thread.empty() && !process.has_context) process.look_for_context();
    if (process.has_context) seen.push_back(pid);
    if (!process.is_watched()) continue;
    period_ns =
        std::min(period_ns, process.driver_thread.empty() ? kPeriodWhenNewNs : kPeriodWithDriverNs);
  }
  int64_t cost_ns = clock_ns(CLOCK_THREAD_CPUTIME_ID) - began_cpu_ns;
  if (at_all) due_ns_ = began_ns + std::min(cost_ns * kRestsALook, kLongestRestNs);
  closer_look_due_ns_ = period_ns == INT64_MAX
                            ? INT64_MAX
                            : began_ns + std::max(period_ns, cost_ns * kRestsACloserLook);
  return seen;
}

}  // namespace cudaviz
