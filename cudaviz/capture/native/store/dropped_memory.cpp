#include "store/dropped_memory.h"

#include <algorithm>
#include <set>

namespace cudaviz {
namespace {

using Change = DroppedMemory::Change;

constexpr size_t kBytesAnIndexEntry = 64;
constexpr int64_t kAlignment = 512;

// For an action, or for a baseline's level.
std::pair<int8_t, bool> sign_and_is_segment(const std::string& word) {
  if (word == "alloc" || word == "block") return {1, false};
  if (word == "free_completed") return {-1, false};
  if (word == "segment_alloc" || word == "segment_map" || word == "segment") return {1, true};
  return {word == "segment_free" || word == "segment_unmap" ? -1 : 0, true};
}

// Which of one device's pools have memory that the driver's rows also have.
std::set<uint16_t> inside_the_drivers(const std::vector<Change>& owned, size_t older,
                                      const std::vector<DroppedMemory::Pool>& pools) {
  std::map<uint16_t, size_t> largest;
  std::set<uint16_t> inside;
  for (size_t at = 0; at < owned.size(); ++at) {
    const Change& change = owned[at];
    if (pools[change.pool].is_drivers()) continue;
    // A pool that names no supplier, such as a function given to CuPy, has RMM or the like.
    if (!pools[change.pool].has_supplier) inside.insert(change.pool);
    if (change.sign < 0 || change.addr == kNull) continue;
    size_t& most = largest.try_emplace(change.pool, at).first->second;
    if (change.bytes > owned[most].bytes) most = at;
  }
  for (auto [pool, at] : largest) {
    int64_t address = owned[at].addr, around = 0;
    for (size_t earlier = 0; earlier < std::max(at, older); ++earlier) {
      const Change& change = owned[earlier];
      bool is_around = change.addr <= address && address < change.addr + change.bytes;
      if (pools[change.pool].is_drivers() && is_around) around += change.sign * change.bytes;
    }
    if (around > 0) inside.insert(pool);
  }
  return inside;
}

// The most that the driver gave and no followed allocator accounts for. The first `older` are live
// at the start.
int64_t unfollowed_peak(const std::vector<Change>& owned, size_t older,
                        const std::vector<DroppedMemory::Pool>& pools) {
  std::set<uint16_t> inside = inside_the_drivers(owned, older, pools);
  // An allocation that has a row of each kind must not show between the two.
  auto key = [](const Change& c) {
    return std::pair(c.addr, (c.bytes + kAlignment - 1) / kAlignment);
  };
  std::set<std::pair<int64_t, int64_t>> of_driver, of_both;
  for (const Change& change : owned) {
    if (pools[change.pool].is_drivers()) of_driver.insert(key(change));
  }
  for (const Change& change : owned) {
    if (inside.count(change.pool) && of_driver.count(key(change))) of_both.insert(key(change));
  }
  int64_t level = 0, peak = 0;
  for (size_t at = 0; at < owned.size(); ++at) {
    const Change& change = owned[at];
    int side = pools[change.pool].is_drivers() - static_cast<int>(inside.count(change.pool));
    if (!of_both.count(key(change))) level += side * change.sign * change.bytes;
    if (at + 1 >= older) peak = std::max(peak, level);
  }
  return peak;
}

}  // namespace

DroppedMemory::Changes DroppedMemory::changes_in(const Table& rows) {
  const Column& words = rows[rows.spec->name == "baseline" ? "level" : "action"];
  const Column &pool = rows["pool"], &addr = rows["addr"], &bytes = rows["bytes"],
               &device = rows["device"];
  std::vector<std::pair<int8_t, bool>> meanings;
  for (const std::string& word : words.texts) meanings.push_back(sign_and_is_segment(word));
  // The last is for a row that names none.
  std::vector<uint16_t> places;
  for (size_t at = 0; at <= pool.texts.size(); ++at) {
    std::string name = at < pool.texts.size() ? pool.texts[at] : "";
    auto found =
        std::find_if(pools_.begin(), pools_.end(), [&](auto& p) { return p.name == name; });
    places.push_back(found - pools_.begin());
    if (found == pools_.end()) pools_.push_back({name});
  }
  Changes changes;
  changes.reserve(rows.rows);
  for (uint32_t row = 0; row < rows.rows; ++row) {
    if (words[row] == kNull || !meanings[words[row]].first) continue;
    auto [sign, is_segment] = meanings[words[row]];
    changes.push_back({addr[row], bytes.value_or(row, 0), device[row], row,
                       places[pool.value_or(row, pool.texts.size())], sign, is_segment});
  }
  return changes;
}

void DroppedMemory::index() {
  Column& level = live_["level"];
  if (!std::exchange(is_indexed_, true)) {
    for (const Change& change : changes_in(live_)) {
      Account account{change.pool, change.device, change.is_segment};
      totals_[account] += change.bytes;
      if (change.addr != kNull) continue;
      without_address_[account] += change.bytes;
      level.set(change.row, kNull);
    }
  }
  live_.keep_if([&](size_t row) { return level[row] != kNull; });
  freed_rows_ = 0;
  by_place_ = {};
  by_block_ = {};
  const Column& block = live_["block"];
  for (const Change& change : changes_in(live_)) {
    by_place_[change] = change.row;
    if (block[change.row] != kNull) by_block_[block[change.row]] = change.row;
  }
}

void DroppedMemory::add(const Table& allocator, const Table& pools) {
  if (!is_indexed_ || 2 * freed_rows_ > live_.rows) index();
  Changes changes = changes_in(allocator);
  for (size_t row = 0; row < pools.rows; ++row) {
    for (Pool& pool : pools_) {
      if (pool.name != pools["name"].text(row)) continue;
      if (pools["memory"][row] != kNull) pool.memory = pools["memory"].text(row);
      pool.holds_arrays = pools["holds_arrays"].value_or(row, true);
      pool.has_supplier = pools["draws_on"][row] != kNull;
    }
  }
  raise_unfollowed_peaks(changes);
  raise_peaks(changes);
  pair(changes, allocator);
}

void DroppedMemory::raise_peaks(const Changes& changes) {
  // A running sum and its peak, which the accounts of one kind and device share.
  struct Gauge {
    int64_t level = 0, *peak = nullptr;
  };
  std::map<int64_t*, Gauge> gauges;
  auto gauge_of = [&](const Account& account) -> Gauge* {
    auto [place, device, is_segment] = account;
    const Pool& pool = pools_[place];
    int64_t* peak = pool.memory == "host" && !is_segment ? &peak_host_bytes : nullptr;
    if (pool.memory == "device") peak = is_segment ? &peaks[device].reserved : &peaks[device].used;
    return peak && pool.holds_arrays ? &gauges.try_emplace(peak, Gauge{0, peak}).first->second
                                     : nullptr;
  };
  for (const auto& [account, bytes] : totals_) {
    if (Gauge* gauge = gauge_of(account)) gauge->level += bytes;
  }
  for (auto& [peak, gauge] : gauges) *peak = std::max(*peak, gauge.level);

  auto total = totals_.end();
  Gauge* gauge = nullptr;
  for (const Change& change : changes) {
    Account account{change.pool, change.device, change.is_segment};
    if (total == totals_.end() || total->first != account) {
      total = totals_.try_emplace(account).first;
      gauge = gauge_of(account);
    }
    total->second += change.sign * change.bytes;
    if (gauge) *gauge->peak = std::max(*gauge->peak, gauge->level += change.sign * change.bytes);
  }
}

void DroppedMemory::raise_unfollowed_peaks(const Changes& changes) {
  auto is_drivers = [&](const Change& change) { return pools_[change.pool].is_drivers(); };
  if (std::none_of(pools_.begin(), pools_.end(), [](auto& pool) { return pool.is_drivers(); }))
    return;
  // Without a change of a segment, or of a pool that has none, the level stays as it was.
  std::set<uint16_t> with_segments;
  for (const auto& [account, bytes] : totals_) {
    if (bytes && std::get<bool>(account)) with_segments.insert(std::get<uint16_t>(account));
  }
  for (const Change& change : changes) {
    if (change.is_segment) with_segments.insert(change.pool);
  }
  auto is_owned = [&](const Change& change) {
    return (change.is_segment || !with_segments.count(change.pool)) &&
           pools_[change.pool].memory == "device";
  };
  if (!peaks.empty() && std::none_of(changes.begin(), changes.end(), is_owned)) return;

  std::map<int64_t, Changes> by_device;
  for (const Change& change : changes_in(live_)) {
    if (is_owned(change)) by_device[change.device].push_back(change);
  }
  for (const auto& [account, bytes] : without_address_) {
    auto [pool, device, is_segment] = account;
    Change rest{kNull, bytes, device, 0, pool, 1, is_segment};
    if (bytes && is_owned(rest)) by_device[device].push_back(rest);
  }
  std::map<int64_t, size_t> older;
  for (const auto& [device, owned] : by_device) older[device] = owned.size();
  for (const Change& change : changes) {
    if (is_owned(change)) by_device[change.device].push_back(change);
  }
  for (const auto& [device, owned] : by_device) {
    if (std::none_of(owned.begin(), owned.end(), is_drivers)) continue;
    int64_t& peak = peaks[device].unfollowed;
    peak = std::max(peak, unfollowed_peak(owned, older[device], pools_));
  }
}

// Addresses are reused, so a free belongs to the latest allocation at its address.
void DroppedMemory::pair(const Changes& changes, const Table& allocator) {
  constexpr size_t kFreed = SIZE_MAX;
  std::unordered_map<Change, size_t, AtPlace> newer;
  std::vector<bool> stays(changes.size());
  Column &level = live_["level"], &block = live_["block"];
  for (size_t at = 0; at < changes.size(); ++at) {
    const Change& change = changes[at];
    size_t earlier = kFreed;
    if (change.addr != kNull) {
      size_t& latest = newer.try_emplace(change, kFreed).first->second;
      earlier = std::exchange(latest, change.sign > 0 ? at : kFreed);
      if ((stays[at] = change.sign > 0)) continue;
    }
    if (earlier != kFreed) {
      stays[earlier] = false;
    } else if (auto older = by_place_.extract(change)) {
      level.set(older.mapped(), kNull);
      by_block_.erase(block[older.mapped()]);
      ++freed_rows_;
    } else {
      without_address_[{change.pool, change.device, change.is_segment}] +=
          change.sign * change.bytes;
    }
  }

  RowNumbers rows;
  for (size_t at = 0; at < changes.size(); ++at) {
    if (stays[at]) rows.push_back(changes[at].row);
  }
  auto row = static_cast<uint32_t>(live_.rows);
  live_.append(allocator, rows);
  int64_t levels[] = {level.code_of("block"), level.code_of("segment")};
  for (size_t at = 0; at < changes.size(); ++at) {
    if (!stays[at]) continue;
    level.set(row, levels[changes[at].is_segment]);
    if (block[row] != kNull) by_block_[block[row]] = row;
    by_place_[changes[at]] = row++;
  }
}

void DroppedMemory::add_uses(const Table& operands) {
  if (!is_indexed_) index();
  const Column &block = operands["block"], &time = operands["time_ns"],
               &stack = operands["stack_id"], &kind = operands["kind"];
  Column &last_time = live_["last_used_ns"], &last_stack = live_["last_used_stack_id"];
  for (size_t row = 0; row < operands.rows; ++row) {
    auto found = by_block_.find(block[row]);
    if (found == by_block_.end()) continue;
    last_time.set(found->second, time[row]);
    last_stack.set(found->second, stack[row]);
    std::string_view use = kind.text(row);
    if (use != "launch" && use != "copy" && use != "graph")
      live_["exposed"].set(found->second, true);
  }
}

Table DroppedMemory::live() const {
  Table baseline("baseline");
  const Column& level = live_["level"];
  for (const std::string name : {"block", "segment"}) {
    RowNumbers rows;
    for (uint32_t row = 0; row < live_.rows; ++row) {
      if (level.text(row) == name) rows.push_back(row);
    }
    baseline.append(live_, rows);
    for (const auto& [account, bytes] : without_address_) {
      auto [pool, device, is_segment] = account;
      if (!bytes || is_segment != (name == "segment")) continue;
      size_t row = baseline.rows++;
      baseline["level"].set_text(row, name);
      if (!pools_[pool].name.empty()) baseline["pool"].set_text(row, pools_[pool].name);
      baseline["device"].set(row, device);
      baseline["bytes"].set(row, bytes);
      baseline["inferred"].set(row, true);
    }
  }
  return baseline;
}

size_t DroppedMemory::bytes() const {
  return live_.bytes() + (by_place_.size() + by_block_.size()) * kBytesAnIndexEntry;
}

}  // namespace cudaviz
