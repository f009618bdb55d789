// What is left of allocator rows that are dropped: the live blocks and the peaks. It keeps for one
// process what live/store.py keeps for several, and a test holds the two equal.
#pragma once

#include "frames/table.h"

namespace cudaviz {

struct Peaks {
  int64_t used = 0, reserved = 0, unfollowed = 0;
};

class DroppedMemory {
 public:
  // By device, of which one may be kNull.
  std::map<int64_t, Peaks> peaks;
  int64_t peak_host_bytes = 0;

  // Before any row is dropped.
  void start_from(const Table& baseline) { live_.append(baseline); }
  void add(const Table& allocator, const Table& pools);
  void add_uses(const Table& operands);
  // The frame `baseline`.
  Table live() const;
  size_t bytes() const;

  // An allocation, or a free.
  struct Change {
    int64_t addr, bytes, device;
    uint32_t row;
    // A place in `pools_`.
    uint16_t pool;
    int8_t sign;
    bool is_segment;

    bool operator==(const Change& other) const {
      return addr == other.addr && device == other.device && pool == other.pool &&
             is_segment == other.is_segment;
    }
  };
  struct Pool {
    std::string name, memory = "device";
    bool holds_arrays = true, has_supplier = false;

    bool is_drivers() const { return !holds_arrays && memory == "device"; }
  };

 private:
  struct AtPlace {
    size_t operator()(const Change& change) const { return change.addr * 2 + change.is_segment; }
  };
  using Changes = std::vector<Change>;
  // A pool, a device, and whether it is of segments.
  using Account = std::tuple<uint16_t, int64_t, bool>;

  Changes changes_in(const Table& rows);
  void index();
  void raise_peaks(const Changes& changes);
  void raise_unfollowed_peaks(const Changes& changes);
  void pair(const Changes& changes, const Table& allocator);

  std::vector<Pool> pools_;
  // Rows whose `level` is null have been freed.
  Table live_{"baseline"};
  size_t freed_rows_ = 0;
  bool is_indexed_ = false;
  std::unordered_map<Change, uint32_t, AtPlace> by_place_;
  std::unordered_map<int64_t, uint32_t> by_block_;
  std::map<Account, int64_t> totals_, without_address_;
};

}  // namespace cudaviz
