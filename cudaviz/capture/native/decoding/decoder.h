// Turns each drain of the journals into one batch of rows.
#pragma once

#include "decoding/drain.h"
#include "decoding/pairing.h"
#include "decoding/places.h"
#include "decoding/resources.h"
#include "decoding/rows.h"

namespace cudaviz {

// For one thread at a time.
class Decoder {
 public:
  struct Decoded {
    Batch batch;
    // Those that have ended.
    std::vector<WorkRecord> kernels;
    std::vector<Place> places;
  };

  Pairing pairing;
  ResourceBook resources;
  RowMaker rows;

  Decoder(int32_t process, int64_t start_ns)
      : pairing(start_ns), rows(process), process_(process) {}

  Decoded decode(Drain& drain, int64_t now_ns);
  // The launches and NVTX ranges that have not ended, as far as is known.
  Batch outstanding();
  std::vector<WorkRecord> queued_kernels();
  // The rows that are written once, and that a later recording needs too: stacks, live streams and
  // every other frame that has a key and no bound.
  const Batch& standing();
  // Innermost first.
  std::vector<stacks::Frame> user_frames(uint32_t stack);

 private:
  void place(PairedWork& work);
  void add_threads(const Drain& drain, Batch& batch);
  void tidy_standing();

  int32_t process_;
  Places places_;
  Batch standing_;
  size_t tidy_rows_ = 0;
  std::vector<RangeRecord> open_ranges_;
  std::set<int64_t> shown_threads_;
  std::unordered_map<int64_t, std::string> thread_names_;
};

}  // namespace cudaviz
