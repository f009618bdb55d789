#include "store/dropped.h"

#include <algorithm>

namespace cudaviz {

void Dropped::add_work(const Batch& oldest, const Batches& later) {
  if (const Table* rows = oldest.find("launches")) {
    launches += rows->rows;
    const Column &start = (*rows)["start_ns"], &end = (*rows)["end_ns"];
    for (size_t row = 0; row < rows->rows; ++row) {
      if (start[row] != kNull && end[row] != kNull) kernel_ns += end[row] - start[row];
    }
  }
  if (const Table* rows = oldest.find("copies")) {
    const Column &kind = (*rows)["kind"], &bytes = (*rows)["bytes"];
    for (size_t row = 0; row < rows->rows; ++row) {
      if (kind.text(row) == "memset") continue;
      ++copies;
      copy_bytes += bytes.value_or(row, 0);
    }
  }
  if (const Table* rows = oldest.find("syncs")) {
    const Column& kind = (*rows)["kind"];
    for (size_t row = 0; row < rows->rows; ++row) syncs += kind.text(row) != "stream_wait_event";
  }
  // Time that kept work also covers is counted with that work.
  Batches all{&oldest};
  all.insert(all.end(), later.begin(), later.end());
  busy_ns += cudaviz::busy_ns(all) - cudaviz::busy_ns(later);
}

void Dropped::add_frames(Batch& batch, int32_t process) const {
  Table baseline = memory.live(), peaks("dropped_peaks");
  baseline["process"].values.assign(baseline.rows, process);
  batch.add(std::move(baseline));
  batch.add(time.rows(process));
  for (const auto& [device, own] : memory.peaks) {
    size_t row = peaks.rows++;
    peaks["process"].set(row, process);
    peaks["device"].set(row, device);
    peaks["is_shared"].set(row, false);
    peaks["peak_used_bytes"].set(row, own.used);
    peaks["peak_reserved_bytes"].set(row, own.reserved);
    peaks["peak_unfollowed_bytes"].set(row, own.unfollowed);
  }
  batch.add(std::move(peaks));
}

std::map<std::string, int64_t> Dropped::figures() const {
  if (!events) return {};
  Peaks most;
  for (const auto& [device, own] : memory.peaks) {
    most = {std::max(most.used, own.used), std::max(most.reserved, own.reserved),
            std::max(most.unfollowed, own.unfollowed)};
  }
  return {{"events", events},
          {"until_ns", until_ns},
          {"launches", launches},
          {"kernel_ns", kernel_ns},
          {"copies", copies},
          {"copy_bytes", copy_bytes},
          {"busy_ns", busy_ns},
          {"syncs", syncs},
          {"peak_used_bytes", most.used},
          {"peak_reserved_bytes", most.reserved},
          {"peak_unfollowed_bytes", most.unfollowed},
          {"peak_host_bytes", memory.peak_host_bytes}};
}

}  // namespace cudaviz
