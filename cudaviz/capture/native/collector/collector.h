// The thread that empties the journals, and pairs, stores and writes what they held. It takes no
// GIL and no signal. Python is called only for a reader, or for what the C++ cannot describe.
#pragma once

#include <mutex>

#include "collector/errands.h"
#include "collector/gpu_children.h"
#include "collector/news.h"
#include "collector/sink.h"

namespace cudaviz {

class Collector {
 public:
  // For all collectors, decoders and sinks. Its holder takes a LeafMutex now and then, and never
  // the GIL. A fork takes it too, so that the child finds them whole.
  static std::unique_lock<std::mutex> lock();
  static std::unique_lock<std::mutex> try_lock();

  // These need the lock.
  const std::shared_ptr<Decoder> decoder;
  Clues clues;

  // `catch_up` has the sources look at the news, and `pass_on` only hands rows to the listeners.
  // Throws std::system_error if no thread can start.
  Collector(std::shared_ptr<Errand> catch_up, std::shared_ptr<Errand> pass_on);
  ~Collector() { stop(); }
  // One that a Ctrl-C has left without an owner would take the next one's events. Needs the GIL.
  static void stop_any();

  // None of these may be called with the lock or the GIL.
  void stop();
  // Brings the sinks up to date. After `is_final`, no more is heard of the work so far.
  News collect(bool is_final);
  // For the rows that Python makes of that news.
  void store_emitted();
  // The live blocks and segments, with their pools and stacks.
  Batch live_memory();
  // `state` has the rows of Python's that a new recording would not hear of.
  void join(const std::shared_ptr<Sink>& sink, Batch state);
  void leave(const std::shared_ptr<Sink>& sink);
  void watch_children(bool is_wanted);
  // A fork has nothing to import first, so it may use the GPU at once.
  void look_for_children();

 private:
  enum class Samples { if_due, always };

  void run();
  // Returns how long to sleep.
  int64_t take_turn();
  // These need the lock.
  void step(Samples samples, bool with_live = false);
  void take_and_store(Samples samples, bool with_live);
  bool is_watched() const;
  bool has_file() const;
  void call_readers(bool is_due);
  // Whether a listener needs words from Python, or a file that the program may never get to close.
  bool lacks_words(const Decoder::Decoded& decoded);
  void fail(const std::exception& error);
  void note_children(const std::vector<int32_t>& pids);

  const pid_t process_;
  const std::shared_ptr<Errand> catch_up_, pass_on_;
  std::atomic<bool> is_stopping_{false}, watches_children_{false}, has_forked_{false};
  pthread_t thread_;
  std::mutex children_mutex_;
  std::unique_ptr<GpuChildren> children_ = std::make_unique<GpuChildren>();

  std::vector<std::shared_ptr<Sink>> sinks_;
  Drain drain_;
  News news_;
  std::set<int32_t> gpu_children_;
  std::set<int32_t> unread_functions_;
  size_t work_this_period_ = 0;
  int64_t due_ns_ = 0, drained_ns_ = 0, sampled_ns_ = 0, caught_up_ns_ = 0;
  // Each is set once Python has been called for it.
  bool is_broken_ = false, has_context_ = false, has_fault_ = false, has_overflowed_ = false;
  bool has_untimed_ = false;
  bool had_events_ = false, wants_words_ = false;
};

}  // namespace cudaviz
