#include "collector/sink.h"

#include <algorithm>

namespace cudaviz {
namespace {

constexpr size_t kMostUnreadRows = 100'000;
// For a reader that is stuck. A smaller `max_bytes` must not cost one that is only slow its rows.
constexpr size_t kLeastRoomForUnread = 8 << 20;

bool has_earlier(const Table* table, const char* column, int64_t time_ns) {
  if (!table) return false;
  const std::vector<int64_t>& times = (*table)[column].values;
  return std::any_of(times.begin(), times.end(),
                     [&](int64_t time) { return time != kNull && time < time_ns; });
}

void cut_samples(Table& samples, int64_t start_ns) {
  Column &starts = samples["start_ns"], &ends = samples["end_ns"], &cpu = samples["cpu_ns"];
  for (size_t row = 0; row < samples.rows; ++row) {
    if (starts[row] >= start_ns || ends[row] <= start_ns) continue;
    double share = 1.0 * (ends[row] - start_ns) / (ends[row] - starts[row]);
    cpu.set(row, static_cast<int64_t>(cpu[row] * share));
    starts.set(row, start_ns);
  }
  samples.keep_if([&](size_t row) { return ends[row] > start_ns; });
}

}  // namespace

void Sink::begin(int32_t process, int64_t at_ns, const Batch& state) {
  start_ns = at_ns;
  store.emplace(process, at_ns, max_bytes_);
  add(state);
}

void Sink::add(const Batch& batch, const SharedChunk& events) {
  if (const Table* pools = batch.find("pools"); pools && !wants_host_) {
    for (size_t row = 0; row < pools->rows; ++row) {
      if ((*pools)["memory"].text(row) == "host")
        unwanted_pools_.emplace((*pools)["name"].text(row));
    }
  }
  is_all_own(batch) ? keep(batch, events) : keep(own_share(batch), nullptr);
}

bool Sink::is_all_own(const Batch& batch) const {
  return unwanted_pools_.empty() && !has_earlier(batch.find("launches"), "launch_ns", start_ns) &&
         !has_earlier(batch.find("copies"), "launch_ns", start_ns) &&
         !has_earlier(batch.find("samples"), "start_ns", start_ns) &&
         !has_earlier(batch.find("ranges"), "start_ns", start_ns);
}

Batch Sink::own_share(Batch batch) const {
  for (auto& [name, table] : batch.tables) {
    if (name == "launches" || name == "copies") {
      const Column& called = table["launch_ns"];
      table.keep_if([&](size_t row) { return called.value_or(row, start_ns) >= start_ns; });
    } else if (name == "allocator" || name == "baseline" || name == "pools") {
      const Column& pool = table[name == "pools" ? "name" : "pool"];
      table.keep_if([&](size_t row) { return !unwanted_pools_.count(pool.text(row)); });
    } else if (name == "samples") {
      cut_samples(table, start_ns);
    } else if (name == "ranges") {
      for (int64_t& start : table["start_ns"].values) start = std::max(start, start_ns);
    }
  }
  return batch;
}

void Sink::keep(const Batch& batch, const SharedChunk& events) {
  if (const Table* launches = batch.find("launches")) {
    const Column& ends = (*launches)["end_ns"];
    for (size_t row = 0; row < launches->rows; ++row) untimed += ends[row] == kNull;
  }
  if (store) {
    store->outside_bytes = outside_bytes;
    store->add(batch, events);
  }
  if (newest) newest->add(batch, events);
  if (spool) spool->add(batch);
  if (unread) keep_unread(batch, events);
}

void Sink::keep_unread(const Batch& batch, const SharedChunk& events) {
  size_t held = 0;
  for (const auto& chunk : unread->chunks) held += charged_bytes(*chunk);
  bool is_full = held > std::max(kLeastRoomForUnread, max_bytes_ / 4);
  for (const auto& [name, table] : batch.tables) {
    if (is_full && table.spec->is_bounded) {
      (store ? skipped : lost) += table.rows;
    } else if (!events || !table.spec->is_bounded) {
      unread->newest.add(table);
    }
  }
  if (events && !is_full) unread->append({{events}, {}});
  if (unread->newest.bytes() > kUnpackedBytesAChunk) unread->pack_newest();
}

// Putting the rows of several processes in time order takes memory for as many as are late.
size_t Sink::most_unread_rows() const {
  return store ? kMostUnreadRows : std::min(kMostUnreadRows, 2 * rows_at_a_time_);
}

bool Sink::is_reader_behind() const { return unread && unread->count() > most_unread_rows(); }

bool Sink::is_reader_falling_behind() const {
  return unread && unread->count() > most_unread_rows() / 2;
}

}  // namespace cudaviz
