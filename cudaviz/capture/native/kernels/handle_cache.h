// What is known of a kernel by its handle, for as long as no other can have been given that.
#pragma once

#include <unordered_map>
#include <utility>

#include "core/process.h"
#include "cuda/libraries.h"

namespace cudaviz {

inline std::atomic<uint64_t> handles_epoch{1};

// Code is loaded or unloaded, so a new function may get the handle of one that is gone.
inline void doubt_handles() { ++handles_epoch; }

// There is one for each `Value`, which must have no destructor.
template <class Value>
class HandleCache {
 public:
  // `find` may call the driver.
  template <class Find>
  Value get(CUfunction handle, Find find) {
    uint64_t epoch = handles_epoch.load(std::memory_order_relaxed);
    Entry& own = located(recent_)[mix(0, reinterpret_cast<uintptr_t>(handle)) >> 57];
    if (own.handle != handle || own.epoch != epoch)
      own = {handle, epoch, shared(handle, epoch, find)};
    return own.value;
  }

 private:
  struct Entry {
    CUfunction handle;
    uint64_t epoch;
    Value value;
  };

  template <class Find>
  [[gnu::noinline]] Value shared(CUfunction handle, uint64_t epoch, Find find) {
    std::unique_lock lock(mutex_);
    if (std::exchange(epoch_, epoch) != epoch) values_.clear();
    if (auto known = values_.find(handle); known != values_.end()) return known->second;
    lock.unlock();
    Value value = find();
    lock.lock();
    if (epoch_ == epoch) values_[handle] = value;
    return value;
  }

  // Spares most launches the lock.
  static inline thread_local Entry recent_[128];
  LeafMutex mutex_;
  uint64_t epoch_ = 0;
  std::unordered_map<CUfunction, Value> values_;
};

}  // namespace cudaviz
