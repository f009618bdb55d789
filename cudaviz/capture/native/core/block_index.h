// Finds the block that an address lies in. Not locked.
#pragma once

#include <algorithm>
#include <map>

#include "core/records.h"

namespace cudaviz {

// Most blocks are temporaries. They come and go in a short list, and never reach the tree.
class BlockIndex {
 public:
  // The record must stay where it is until it is removed. It hides an older one at its address.
  void add(const MemoryRecord& block) {
    if (young_count_ == kMostYoung) {
      old_[young_[0].start] = young_[0].block;
      erase(young_);
    }
    young_[young_count_++] = {block.addr, block.addr + block.bytes, &block};
  }

  void remove(const MemoryRecord& block) {
    for (size_t at = young_count_; at--;) {
      if (young_[at].block == &block) return erase(young_ + at);
    }
    auto old = old_.find(block.addr);
    if (old != old_.end() && old->second == &block) old_.erase(old);
  }

  const MemoryRecord* around(int64_t address) const {
    for (size_t at = young_count_; at--;) {
      if (young_[at].start <= address && address < young_[at].end) return young_[at].block;
    }
    auto after = old_.upper_bound(address);
    if (after == old_.begin()) return nullptr;
    const MemoryRecord* block = std::prev(after)->second;
    return address < block->addr + block->bytes ? block : nullptr;
  }

 private:
  static constexpr size_t kMostYoung = 16;

  struct Young {
    int64_t start, end;
    const MemoryRecord* block;
  };

  void erase(Young* young) { std::copy(young + 1, young_ + young_count_--, young); }

  // The oldest first.
  Young young_[kMostYoung];
  size_t young_count_ = 0;
  std::map<int64_t, const MemoryRecord*> old_;
};

}  // namespace cudaviz
