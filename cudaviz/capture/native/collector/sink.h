// One recording's share of what is collected: in its store, in its file, and for its listeners.
#pragma once

#include <optional>
#include <set>

#include "store/spool.h"
#include "store/store.h"

namespace cudaviz {

// It belongs to the holder of Collector::lock().
class Sink {
 public:
  // Nothing where Python keeps the rows, or sends them on.
  std::optional<Store> store;
  // A smaller one, for a reader that often wants the latest events alone.
  std::optional<Store> newest;
  std::shared_ptr<Spool> spool;
  // The rows that Python has yet to take, while it wants them.
  std::optional<Rows> unread;
  // Whether Python is called for them as they come.
  bool is_watched = false;
  int64_t start_ns = 0, end_ns = 0;
  size_t lost = 0, untimed = 0;
  // Rows that the store has, and for which `unread` had no room.
  size_t skipped = 0;
  // What the recorder holds elsewhere and counts against the same bound.
  size_t outside_bytes = 0;

  // Once it has no store, Python takes its rows in batches of `rows_at_a_time`.
  Sink(size_t max_bytes, bool wants_host, size_t rows_at_a_time)
      : max_bytes_(max_bytes), rows_at_a_time_(rows_at_a_time), wants_host_(wants_host) {}

  void begin(int32_t process, int64_t at_ns, const Batch& state);
  // As Store::add.
  void add(const Batch& batch, const SharedChunk& events = nullptr);
  // `batch` without what only another recording, or an earlier time, should have.
  Batch own_share(Batch batch) const;
  // Then the program waits for it.
  bool is_reader_behind() const;
  // Then it is called before its time.
  bool is_reader_falling_behind() const;

 private:
  size_t most_unread_rows() const;
  bool is_all_own(const Batch& batch) const;
  void keep(const Batch& batch, const SharedChunk& events);
  void keep_unread(const Batch& batch, const SharedChunk& events);

  size_t max_bytes_, rows_at_a_time_;
  bool wants_host_;
  std::set<std::string, std::less<>> unwanted_pools_;
};

}  // namespace cudaviz
