#include "collector/collector.h"

#include <unistd.h>

#include <algorithm>

#include "core/journal.h"
#include "cuda/activity.h"
#include "cuda/callbacks.h"
#include "debugging/pending_assertions.h"

namespace cudaviz {
namespace {

constexpr int64_t kWatchedPeriodNs = 100'000'000, kUnwatchedPeriodNs = 200'000'000;
// Each batch takes the GIL for most of a millisecond. A program that queues this much work in a
// period keeps the GPU waiting meanwhile, so it is watched at the slower pace.
constexpr size_t kDenseWork = 400;
constexpr int64_t kFullQueuePeriodNs = 5'000'000;
// Samples alone are not worth a batch more often than this, unless someone watches.
constexpr int64_t kSamplesPeriodNs = 1'000'000'000;
// For what a source reads only when it is asked, such as a counter.
constexpr int64_t kSourcesPeriodNs = 2'000'000'000;
constexpr size_t kRowsWorthAChunk = backlog::kWorthAStep / 2;
// A stack or name is held by the recorder, the decoder and the store.
constexpr size_t kCopiesOfATable = 3;

std::mutex& collector_mutex = *new std::mutex;
std::atomic<Collector*> running;

bool is_queue_full() { return backlog::causes & backlog::kQueuedWork; }

bool is_first(bool& has_been, bool is) { return is && !std::exchange(has_been, true); }

void lock_for_fork() { collector_mutex.lock(); }
void unlock_after_fork() { collector_mutex.unlock(); }

}  // namespace

std::unique_lock<std::mutex> Collector::lock() { return std::unique_lock(collector_mutex); }

std::unique_lock<std::mutex> Collector::try_lock() { return {collector_mutex, std::try_to_lock}; }

Collector::Collector(std::shared_ptr<Errand> catch_up, std::shared_ptr<Errand> pass_on)
    : decoder(std::make_shared<Decoder>(getpid(), now_ns())),
      process_(getpid()),
      catch_up_(std::move(catch_up)),
      pass_on_(std::move(pass_on)) {
  // After the LeafMutexes' handler, and so before them in a fork.
  [[maybe_unused]] static int once =
      pthread_atfork(lock_for_fork, unlock_after_fork, unlock_after_fork);
  thread_ = start_thread("cudaviz collect", [this] { run(); });
  running = this;
}

void Collector::stop_any() {
  if (Collector* earlier = running) earlier->stop();
}

void Collector::stop() {
  Collector* own = this;
  running.compare_exchange_strong(own, nullptr);
  // A forked child has no such thread, and its copy of what that thread changes may be half
  // changed.
  if (process_ != getpid()) return static_cast<void>(children_.release());
  if (is_stopping_.exchange(true)) return;
  backlog::wake_collector();
  pthread_join(thread_, nullptr);
  backlog::set(backlog::kReader, false);
  auto held = lock();
  drain_ = {};
  clues = {};
}

void Collector::run() {
  due_ns_ = steady_ns() + kWatchedPeriodNs;
  for (backlog::sleep(kWatchedPeriodNs); !is_stopping_;) {
    int64_t rest_ns = kUnwatchedPeriodNs;
    try {
      rest_ns = take_turn();
    } catch (const std::exception& error) {
      auto held = lock();
      fail(error);
    }
    backlog::sleep(is_queue_full() ? std::min(rest_ns, kFullQueuePeriodNs) : rest_ns);
  }
}

int64_t Collector::take_turn() {
  int64_t children_due_ns = INT64_MAX;
  if (watches_children_) {
    std::lock_guard looking(children_mutex_);
    note_children(children_->look(has_forked_.exchange(false)));
    children_due_ns = children_->closer_look_due_ns();
  }
  bool is_due = steady_ns() >= due_ns_;
  // CUPTI hands over full buffers by itself.
  if (is_due || is_queue_full()) activity::flush(false);
  std::vector<std::shared_ptr<Spool>> spools;
  if (is_due || backlog::is_step_due) {
    auto held = lock();
    step(Samples::if_due);
    for (const auto& sink : sinks_) {
      if (sink->spool) spools.push_back(sink->spool);
    }
    call_readers(is_due);
    if (is_due) {
      bool is_dense = std::exchange(work_this_period_, 0) >= kDenseWork;
      due_ns_ = steady_ns() + (is_watched() && !is_dense ? kWatchedPeriodNs : kUnwatchedPeriodNs);
      activity::end_period(is_watched() || has_file());
    }
  }
  for (const auto& spool : spools) {
    if (!spool->write()) catch_up_->wake();
  }
  errands::let_garbage_go();
  return std::min(due_ns_, children_due_ns) - steady_ns();
}

void Collector::call_readers(bool is_due) {
  bool has_rows = false, asks_sources = wants_words_;
  for (const auto& sink : sinks_) {
    bool is_awaited = is_due && sink->is_watched && sink->unread && sink->unread->count();
    if (!is_awaited && !sink->is_reader_falling_behind()) continue;
    has_rows = true;
    asks_sources |= !sink->is_watched;
    // A listener may keep its batches, and frees them with the GIL held.
    if (sink->unread->newest.rows()) sink->unread->pack_newest();
  }
  asks_sources |= steady_ns() >= caught_up_ns_ + kSourcesPeriodNs;
  if (has_rows) (asks_sources ? catch_up_ : pass_on_)->wake();
}

bool Collector::has_file() const {
  return std::any_of(sinks_.begin(), sinks_.end(), [](auto& sink) { return !!sink->spool; });
}

void Collector::fail(const std::exception& error) {
  is_broken_ = true;
  news_.failure = error.what();
  catch_up_->wake();
}

bool Collector::is_watched() const {
  return std::any_of(sinks_.begin(), sinks_.end(), [](auto& sink) { return sink->is_watched; });
}

void Collector::step(Samples samples, bool with_live) {
  if (is_broken_) return drain_.refill(false, true);
  try {
    take_and_store(samples, with_live);
  } catch (const std::exception& error) {
    fail(error);
  }
}

void Collector::take_and_store(Samples samples, bool with_live) {
  bool with_samples = samples == Samples::always || had_events_ || is_watched() ||
                      steady_ns() >= sampled_ns_ + kSamplesPeriodNs;
  if (with_samples) sampled_ns_ = steady_ns();
  drain_.refill(with_live, with_samples);
  drained_ns_ = now_ns();
  work_this_period_ += drain_.activities.size();
  Decoder::Decoded decoded = decoder->decode(drain_, drained_ns_);
  had_events_ = decoded.batch.rows() > drain_.samples.size();
  bool has_failed_assertion = pending_assertions::any();
  news_.add(drain_, decoded, has_failed_assertion);
  clues.add(drain_, decoded);

  // Packed once, for all the recordings and their readers.
  SharedChunk events;
  if (decoded.batch.rows() >= kRowsWorthAChunk) {
    events = std::make_shared<Chunk>(decoded.batch, Chunk::Frames::bounded);
    if (!events->rows) events.reset();
  }
  bool is_behind = false;
  for (const auto& sink : sinks_) {
    sink->outside_bytes = kCopiesOfATable * (names::bytes() + stacks::bytes());
    sink->lost += drain_.lost;
    sink->add(decoded.batch, events);
    is_behind |= sink->is_reader_behind();
  }
  backlog::set(backlog::kReader, is_behind);

  bool lacks = lacks_words(decoded);
  wants_words_ |= lacks || !decoded.places.empty();
  if ((lacks && has_file()) || is_behind) catch_up_->wake();
  // What a failure leaves on the GPU does not last.
  bool has_failure = is_first(has_fault_, callbacks::fatal_status);
  // Not at once, as the step may be that of Python's last answer to the same failure.
  if (has_failure || has_failed_assertion || !drain_.refusals.empty())
    catch_up_->wake(kWatchedPeriodNs);
}

bool Collector::lacks_words(const Decoder::Decoded& decoded) {
  bool lacks = drain_.lost;
  lacks |= is_first(has_context_, !decoder->resources.live_contexts.empty());
  lacks |= is_first(has_overflowed_, tables_overflowed);
  lacks |= is_first(has_untimed_, !clues.untimed.empty());
  for (const Place& place : decoded.places) lacks |= !place.is_on_disk && place.file != "<string>";
  for (const FunctionRecord& function : drain_.functions) {
    if (function.users_module) unread_functions_.insert(function.id);
  }
  for (int32_t function : news_.long_functions) lacks |= unread_functions_.erase(function);
  return lacks;
}

void Collector::note_children(const std::vector<int32_t>& pids) {
  if (pids.empty()) return;
  auto held = lock();
  for (int32_t pid : pids) {
    news_.gpu_children[pid] = now_ns();
    if (gpu_children_.insert(pid).second && has_file()) catch_up_->wake();
  }
}

News Collector::collect(bool is_final) {
  if (is_final && watches_children_) {
    std::lock_guard looking(children_mutex_);
    note_children(children_->look(true));
  }
  activity::flush(is_final);
  auto held = lock();
  step(Samples::always);
  wants_words_ = false;
  caught_up_ns_ = steady_ns();
  return std::exchange(news_, {});
}

void Collector::store_emitted() {
  auto held = lock();
  step(Samples::if_due);
}

Batch Collector::live_memory() {
  auto held = lock();
  step(Samples::always, true);
  Batch batch;
  batch.add(decoder->rows.baseline(std::move(drain_.memory.live)));
  const Batch& standing = decoder->standing();
  for (const char* frame : {"pools", "stacks", "sources", "files"}) {
    if (const Table* rows = standing.find(frame)) batch.add(*rows);
  }
  return batch;
}

void Collector::join(const std::shared_ptr<Sink>& sink, Batch state) {
  auto held = lock();
  int64_t start_ns = now_ns();
  step(Samples::always, true);
  state.add(decoder->rows.baseline(std::move(drain_.memory.live)));
  state.add(decoder->standing());
  sink->begin(process_, start_ns, state);
  sinks_.push_back(sink);
}

void Collector::leave(const std::shared_ptr<Sink>& sink) {
  auto held = lock();
  auto found = std::find(sinks_.begin(), sinks_.end(), sink);
  if (found == sinks_.end()) return;
  step(Samples::always);
  sinks_.erase(found);
  if (!is_broken_) sink->add(decoder->outstanding());
  // Nothing is known of the time after the last drain.
  sink->end_ns = std::max(drained_ns_, sink->start_ns);
}

void Collector::watch_children(bool is_wanted) { watches_children_ = is_wanted; }

void Collector::look_for_children() {
  has_forked_ = true;
  backlog::wake_collector();
}

}  // namespace cudaviz
