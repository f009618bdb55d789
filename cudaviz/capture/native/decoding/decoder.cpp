#include "decoding/decoder.h"

#include <sys/syscall.h>
#include <unistd.h>

namespace cudaviz {
namespace {

constexpr size_t kMostNamesOfThreads = 4096, kFewestStandingToTidy = 1024;

}  // namespace

Decoder::Decoded Decoder::decode(Drain& drain, int64_t now_ns) {
  for (const std::string& name : drain.names) rows.names.push_back(as_utf8(name));
  for (const ResourceRecord& record : drain.resources) resources.add(record);
  open_ranges_ = drain.open_ranges;
  PairedWork work = pairing.add(drain.calls, drain.activities, now_ns);
  place(work);

  Decoded decoded;
  Batch& batch = decoded.batch;
  decoded.places = places_.add(drain.frames, batch);
  auto add = [&](auto make, const auto& records) {
    if (!records.empty()) batch.add((rows.*make)(records));
  };
  add(&RowMaker::launches, work.kernels);
  add(&RowMaker::copies, work.copies);
  add(&RowMaker::allocator, drain.memory.changes);
  add(&RowMaker::operands, drain.memory.operands);
  add(&RowMaker::ranges, drain.ranges);
  add(&RowMaker::samples, drain.samples);
  add(&RowMaker::refused_launches, drain.refused_launches);
  add(&RowMaker::functions, drain.functions);
  rows.add_host_calls(drain.calls, batch);
  if (auto changes = resources.take_changes(); !changes.empty()) rows.add_resources(changes, batch);
  for (auto& [name, table] : drain.emitted.tables) {
    // Most ranges close in the step in which they open.
    table.drop_replaced_rows();
    batch.add(std::move(table));
  }
  add_threads(drain, batch);

  for (const auto& [name, table] : batch.tables) {
    if (!table.spec->is_bounded && !table.spec->key.empty()) standing_.add(table);
  }
  if (standing_.rows() > 2 * tidy_rows_ + kFewestStandingToTidy) tidy_standing();
  decoded.kernels = std::move(work.kernels);
  return decoded;
}

Batch Decoder::outstanding() {
  PairedWork work = pairing.outstanding();
  place(work);
  Batch batch;
  batch.add(rows.launches(work.kernels));
  batch.add(rows.copies(work.copies));
  batch.add(rows.ranges(open_ranges_));
  return batch;
}

std::vector<WorkRecord> Decoder::queued_kernels() {
  PairedWork work = pairing.outstanding();
  place(work);
  return std::move(work.kernels);
}

const Batch& Decoder::standing() {
  tidy_standing();
  return standing_;
}

std::vector<stacks::Frame> Decoder::user_frames(uint32_t stack) {
  std::vector<stacks::Frame> frames;
  const Table& all = standing_["stacks"];
  // A frame's row is its id less 1.
  for (int64_t site; stack && (site = all["site"].value_or(stack - 1, 0));) {
    stacks::Frame& frame = frames.emplace_back();
    frame.file = all["file"].text(site - 1);
    frame.line = static_cast<int>(all["line"].value_or(site - 1, kUnknown));
    frame.function = all["function"].text(site - 1);
    stack = static_cast<uint32_t>(all["parent"].value_or(site - 1, 0));
  }
  return frames;
}

void Decoder::place(PairedWork& work) {
  for (WorkRecord& kernel : work.kernels) resources.place(kernel);
  for (WorkRecord& copy : work.copies) {
    resources.place(copy);
    resources.name_ends(copy);
  }
}

void Decoder::add_threads(const Drain& drain, Batch& batch) {
  std::set<int64_t> changed;
  for (const auto& [thread, name] : drain.thread_names) {
    if (std::exchange(thread_names_[thread], name) != name && shown_threads_.count(thread)) {
      changed.insert(thread);
    }
  }
  int64_t last = kNull;
  auto note = [&](int64_t thread) {
    if (std::exchange(last, thread) == thread || thread <= 0) return;
    if (shown_threads_.insert(thread).second) changed.insert(thread);
  };
  for (const CallRecord& call : drain.calls) note(call.thread);
  for (const auto& [name, table] : batch.tables) {
    if (table.spec->find("thread") < 0) continue;
    for (int64_t thread : table["thread"].values) note(thread);
  }
  for (int64_t thread : changed) {
    Table& threads = batch["threads"];
    size_t row = threads.rows++;
    threads["id"].set(row, thread);
    threads["process"].set(row, process_);
    if (thread_names_.count(thread)) threads["name"].set_text(row, thread_names_[thread]);
  }
  if (thread_names_.size() < kMostNamesOfThreads) return;
  for (auto entry = thread_names_.begin(); entry != thread_names_.end();) {
    bool has_ended = syscall(SYS_tgkill, process_, entry->first, 0);
    entry = has_ended ? thread_names_.erase(entry) : std::next(entry);
  }
}

void Decoder::tidy_standing() {
  for (auto& [name, table] : standing_.tables) {
    if (name != "stacks") table.drop_replaced_rows();
    if (name != "streams" && name != "contexts") continue;
    const Column& destroyed = table["destroyed_ns"];
    table.keep_if([&](size_t row) { return destroyed[row] == kNull; });
  }
  tidy_rows_ = standing_.rows();
}

}  // namespace cudaviz
