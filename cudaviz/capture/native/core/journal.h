// Records waiting for the collector, and the names that they refer to.
#pragma once

#include <deque>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "core/backlog.h"
#include "core/process.h"
#include "core/records.h"

namespace cudaviz {

// Takes `records` and leaves the memory of `used` in their place, unless a flood made that large.
template <class Record>
void exchange_records(std::vector<Record>& records, std::vector<Record>& used) {
  if (used.capacity() > 2 * backlog::kMostWaiting) used = std::vector<Record>();
  used.clear();
  used.swap(records);
}

template <class Record>
void append_record(std::vector<Record>& records, const Record& record) {
  records.push_back(record);
  // The collector's core last had this memory, and the next records must not wait for it.
  const char* next = reinterpret_cast<const char*>(records.data() + records.size());
  __builtin_prefetch(next + 3 * sizeof(Record), 1);
  __builtin_prefetch(next + 3 * sizeof(Record) + 64, 1);
}

template <class Record>
class Journal {
 public:
  void add(const Record& record) {
    std::lock_guard lock(mutex_);
    append_record(records_, record);
    backlog::note(records_.size());
  }

  void add(const std::vector<Record>& records) {
    std::lock_guard lock(mutex_);
    records_.insert(records_.end(), records.begin(), records.end());
    backlog::note(records_.size());
  }

  void take(std::vector<Record>& used) {
    std::lock_guard lock(mutex_);
    exchange_records(records_, used);
  }

 private:
  LeafMutex mutex_;
  std::vector<Record> records_;
};

// Gives each distinct text a number from 1 up. Not locked.
class TextTable {
 public:
  static constexpr size_t kBytesAnEntry = 96;

  // 0 if the text is new and would take the table past `max_bytes`.
  uint32_t intern(std::string_view text, size_t max_bytes);
  uint32_t find(std::string_view text) const;
  const std::string& text(uint32_t id) const { return texts_[id - 1]; }
  size_t count() const { return texts_.size(); }
  size_t bytes() const { return bytes_; }

 private:
  std::deque<std::string> texts_;
  std::unordered_map<std::string_view, uint32_t> ids_;
  size_t bytes_ = 0;
};

// Never destroyed: CUPTI and NumPy may still call in while the process exits.
extern Journal<CallRecord>& calls;
extern Journal<ActivityRecord>& activities;
extern Journal<ResourceRecord>& resources;
extern Journal<RangeRecord>& ranges;
extern Journal<RefusalRecord>& refusals;
extern Journal<FunctionRecord>& new_functions;
extern Journal<RefusedLaunchRecord>& refused_launches;

// Kernel, range and stream names, and the shapes of arrays.
namespace names {
uint32_t intern(std::string_view name);
// 0 if it has no id yet.
uint32_t find(std::string_view name);
std::string demangled(std::string name);
// The names that are new since the last call, in the order of their ids, demangled.
std::vector<std::string> take_new();
void reset();
size_t bytes();
}  // namespace names

// The most that the name table, and likewise the stack table, may hold.
extern std::atomic<size_t> table_limit_bytes;
// Set when a name or stack was left out for want of room.
extern std::atomic<bool> tables_overflowed;

}  // namespace cudaviz
