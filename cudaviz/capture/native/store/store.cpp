#include "store/store.h"

#include <set>

namespace cudaviz {
namespace {

constexpr size_t kFewestChunks = 16, kFewestRowsToTidy = 256;
// The rest is for events on their way here, and for the copies that packing and folding make.
constexpr double kShareForEvents = 0.5;

Batch unpacked(const Chunk& chunk, bool with_memory) {
  Batch batch;
  for (const PackedTable& table : chunk.tables) {
    bool is_of_memory = table.spec->name == "allocator" || table.spec->name == "operands";
    if (with_memory || !is_of_memory) table.unpack(batch[table.spec->name]);
  }
  return batch;
}

}  // namespace

void Store::add(const Batch& batch, const SharedChunk& events) {
  for (const auto& [name, table] : batch.tables) {
    if (name == "baseline") {
      dropped.memory.start_from(table);
    } else if (table.spec->is_bounded) {
      if (!events) newest_.add(table);
    } else {
      lasting_.add(table);
      if (lasting_[name].rows < 2 * tidy_rows_[name] + kFewestRowsToTidy) continue;
      tidy(lasting_[name]);
      tidy_rows_[name] = lasting_[name].rows;
    }
  }
  if (!events && newest_.bytes() <= std::min(kUnpackedBytesAChunk, max_bytes_ / kFewestChunks))
    return;
  pack();
  if (events) keep(events);
  make_room();
}

void Store::make_room() {
  while (bytes() > max_bytes_ * kShareForEvents && chunks_.size() > 1) drop_oldest();
}

void Store::pack() {
  if (!newest_.rows()) return;
  if (newest_.find("ranges")) newest_["ranges"].drop_replaced_rows();
  keep(std::make_shared<Chunk>(newest_));
  newest_ = {};
}

void Store::keep(SharedChunk chunk) {
  chunk_bytes_ += charged_bytes(*chunk);
  chunks_.push_back(std::move(chunk));
}

void Store::drop_oldest() {
  if (chunks_.empty()) return;
  Batch oldest = unpacked(*chunks_.front(), true);
  chunk_bytes_ -= charged_bytes(*chunks_.front());
  chunks_.pop_front();

  TimeSpan span{dropped.until_ns ? dropped.until_ns : start_ns_, dropped.until_ns};
  for (const auto& [name, table] : oldest.tables)
    span.end = std::max(span.end, time_span(table).end);
  std::deque<Batch> kept;
  Batches later;
  for (const auto& chunk : chunks_) {
    if (chunk->first_ns < span.end) later.push_back(&kept.emplace_back(unpacked(*chunk, false)));
  }
  dropped.events += oldest.rows();
  dropped.until_ns = span.end;
  dropped.add_work(oldest, later);
  later.insert(later.begin(), &oldest);
  if (span.start < span.end) dropped.time.add(later, span, process_, is_gpu_unseen);
  dropped.memory.add(oldest["allocator"], lasting_["pools"]);
  dropped.memory.add_uses(oldest["operands"]);
}

// Also forgets the streams that no kept row can refer to.
void Store::tidy(Table& table) const {
  if (table.spec->name != "stacks") table.drop_replaced_rows();
  if (table.spec->name != "streams" || !dropped.events) return;
  std::set<int64_t> referred;
  auto add_streams_of = [&](const Table& rows) {
    if (rows.spec->find("stream") < 0) return;
    referred.insert(rows["stream"].values.begin(), rows["stream"].values.end());
  };
  add_streams_of(dropped.memory.live());
  for (const auto& [name, rows] : lasting_.tables) add_streams_of(rows);
  int64_t first_ns = dropped.until_ns;
  for (const auto& chunk : chunks_) first_ns = std::min(first_ns, chunk->first_ns);
  const Column &id = table["id"], &destroyed = table["destroyed_ns"];
  table.keep_if([&](size_t row) {
    return destroyed.value_or(row, INT64_MAX) >= first_ns || referred.count(id[row]);
  });
}

Rows Store::copy(bool with_events) const {
  Rows rows{{}, lasting_};
  dropped.add_frames(rows.newest, process_);
  if (!with_events) return rows;
  rows.chunks.assign(chunks_.begin(), chunks_.end());
  rows.newest.add(newest_);
  return rows;
}

size_t Store::bytes() const {
  // The stacks are among the outside bytes.
  const Table* stacks = lasting_.find("stacks");
  size_t lasting_bytes = lasting_.bytes() - (stacks ? stacks->bytes() : 0);
  return chunk_bytes_ + newest_.bytes() + lasting_bytes + dropped.memory.bytes() + outside_bytes;
}

}  // namespace cudaviz
