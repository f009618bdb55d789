#include "store/dropped_time.h"

#include <cmath>
#include <optional>

#include "sampling/sampler.h"
#include "store/pieces.h"

namespace cudaviz {
namespace {

// In the order of schema.PARTS, and then those that only a thread or a queue has.
enum Part : int8_t {
  kKernel,
  kCopy,
  kHost,
  kLaunch,
  kCompile,
  kAllocate,
  kStartUp,
  kBetweenCells,
  kUnknownPart,
  kInSync,
  kInCopy,
  kQueued,
};

constexpr int64_t kLongestStartNs = 1'000'000, kPromptNs = 100'000, kCopySkewNs = 10'000;
constexpr int64_t kLongestUnsampledNs = 30'000'000, kLongestDispatchNs = 1'000'000;

// `part_of(table)` gives what tells the part of each row. `visit` gets each thread and piece.
template <class PartOf, class Visit>
void each_piece(const Batches& events, const char* frame, const char* start, const char* end,
                PartOf part_of, Visit visit) {
  for (const Batch* batch : events) {
    const Table* table = batch->find(frame);
    if (!table) continue;
    const Column &starts = (*table)[start], &ends = (*table)[end], &stacks = (*table)["stack_id"],
                 &threads = (*table)["thread"];
    auto part_at = part_of(*table);
    for (size_t row = 0; row < table->rows; ++row) {
      bool is_timed = starts[row] != kNull;
      visit(threads[row],
            Piece{is_timed ? starts[row] : 0, is_timed ? std::max(starts[row], ends[row]) : 0,
                  static_cast<int32_t>(stacks.value_or(row, -1)), part_at(row)});
    }
  }
}

auto always(Part part) {
  return [part](const Table&) { return [part](size_t) { return part; }; };
}

void add_pieces(Pieces& pieces, const Batches& events, const char* frame, Part part,
                const char* start = "start_ns", const char* end = "end_ns") {
  each_piece(events, frame, start, end, always(part), [&](int64_t, const Piece& piece) {
    if (piece.length()) pieces.push_back(piece);
  });
}

auto parts_of_driver_calls(const Table& calls) {
  return [&kind = calls["kind"]](size_t row) {
    std::string_view name = kind.text(row);
    return name.substr(0, 4) == "free" || name.substr(0, 8) == "allocate" ? kAllocate : kStartUp;
  };
}

auto parts_of_syncs(const Table& syncs) {
  return [&kind = syncs["kind"]](size_t row) {
    return kind.text(row) == "stream_wait_event" ? kLaunch : kInSync;
  };
}

auto parts_of_copies(const Table& copies) {
  return [&kind = copies["kind"], &called = copies["launch_ns"], &returned = copies["return_ns"],
          &ended = copies["end_ns"], &pageable = copies["pageable"],
          &graph = copies["graph"]](size_t row) {
    bool is_download = kind.text(row) == "device_to_host";
    if (!is_download && kind.text(row) != "host_to_device") return kLaunch;
    if (called[row] == kNull || returned[row] == kNull || graph.value_or(row, 0)) return kLaunch;
    bool is_slow = returned[row] - called[row] >= kPromptNs;
    bool has_ended = returned[row] + kCopySkewNs >= ended.value_or(row, INT64_MAX);
    bool blocked = pageable.value_or(row, false) ? is_slow || is_download : is_slow && has_ended;
    return blocked ? kInCopy : kLaunch;
  };
}

// One thread's calls, by frame. An earlier layer takes the time that it shares with a later one.
struct Layers {
  Pieces calls[6], samples;
};

std::map<int64_t, Layers> layers_by_thread(const Batches& events) {
  std::map<int64_t, Layers> threads;
  auto into = [&](size_t layer) {
    return [&threads, layer](int64_t thread, const Piece& piece) {
      Pieces& pieces = threads[thread].calls[layer];
      // A graph's nodes share their call.
      bool is_repeat = !pieces.empty() && pieces.back().start == piece.start &&
                       pieces.back().end == piece.end && pieces.back().part == piece.part;
      if (piece.length() && !is_repeat) pieces.push_back(piece);
    };
  };
  each_piece(events, "compiles", "start_ns", "end_ns", always(kCompile), into(0));
  each_piece(events, "driver_calls", "start_ns", "end_ns", parts_of_driver_calls, into(1));
  each_piece(events, "syncs", "start_ns", "end_ns", parts_of_syncs, into(2));
  each_piece(events, "copies", "launch_ns", "return_ns", parts_of_copies, into(3));
  each_piece(events, "graph_launches", "launch_ns", "return_ns", always(kLaunch), into(4));
  each_piece(events, "launches", "launch_ns", "return_ns", always(kLaunch), into(5));
  each_piece(events, "samples", "start_ns", "end_ns", always(kHost),
             [&](int64_t thread, const Piece& piece) { threads[thread].samples.push_back(piece); });
  return threads;
}

// A short gap that no look fell into is taken to be as the last before the same call.
Pieces like_sampled_gaps(const Pieces& gaps, const Pieces& samples) {
  auto sample_in = [&](const Piece& gap) -> const Piece* {
    int64_t middle = gap.start + gap.length() / 2;
    auto after = std::partition_point(samples.begin(), samples.end(),
                                      [&](const Piece& sample) { return sample.start <= middle; });
    return after != samples.begin() && after[-1].end > middle ? &after[-1] : nullptr;
  };
  auto kind_of = [](const Piece& gap) {
    return std::pair(gap.stack, std::ilogb(gap.length()) / 2);
  };
  std::map<std::pair<int32_t, int>, const Piece*> lenders;
  for (const Piece& gap : gaps) {
    if (gap.length() > kLongestUnsampledNs) continue;
    if (const Piece* sample = sample_in(gap)) lenders.emplace(kind_of(gap), sample);
  }
  Pieces lent;
  for (const Piece& gap : gaps) {
    auto lender = lenders.find(kind_of(gap));
    if (gap.length() > kLongestUnsampledNs || lender == lenders.end()) continue;
    if (const Piece* sample = sample_in(gap)) lender->second = sample;
    lent.push_back({gap.start, gap.end, lender->second->stack, kHost});
  }
  return lent;
}

template <class Test>
Pieces pieces_that(const Pieces& pieces, Test test) {
  Pieces chosen;
  std::copy_if(pieces.begin(), pieces.end(), std::back_inserter(chosen), test);
  return chosen;
}

Pieces of_thread(const Layers& layers, TimeSpan span) {
  Division time(span);
  Pieces calls, gaps, samples = apart(layers.samples);
  for (const Pieces& layer : layers.calls) {
    time.claim(pieces_that(layer, [](const Piece& piece) { return piece.part != kLaunch; }));
    calls.insert(calls.end(), layer.begin(), layer.end());
  }
  calls = apart(std::move(calls));
  // The time that leads up to each call is charged to that call's line.
  for (size_t at = 0; at < calls.size(); ++at) {
    Piece& call = calls[at];
    call.part = kLaunch;
    int64_t since = at ? calls[at - 1].end : call.start;
    if (call.start - since <= sampler::kDispatchNs) {
      call.start = since;
    } else {
      gaps.push_back({since, call.start, call.stack, kLaunch});
    }
  }
  time.claim(std::move(calls));
  time.claim(samples);
  time.claim(like_sampled_gaps(gaps, samples));
  time.claim(
      pieces_that(gaps, [](const Piece& gap) { return gap.length() <= kLongestDispatchNs; }));
  put_in_order(time.claimed);
  return std::move(time.claimed);
}

// An idle GPU waits for the thread that gives it its next work.
Pieces of_feeding_threads(const std::map<int64_t, Pieces>& threads, const Batches& events,
                          int64_t start_ns) {
  std::vector<std::pair<int64_t, int64_t>> work;
  for (const char* frame : {"launches", "copies"}) {
    each_piece(events, frame, "launch_ns", "launch_ns", always(kLaunch),
               [&](int64_t thread, const Piece& piece) {
                 if (thread != kNull && piece.start) work.emplace_back(piece.start, thread);
               });
  }
  std::stable_sort(work.begin(), work.end(),
                   [](auto one, auto other) { return one.first < other.first; });
  std::map<int64_t, Pieces> turns;
  for (auto [launch_ns, thread] : work) {
    int64_t since = std::min(std::exchange(start_ns, launch_ns), launch_ns);
    Pieces& own = turns[thread];
    if (own.empty() || own.back().end < since) own.push_back({since, since});
    own.back().end = launch_ns;
  }
  Pieces pieces;
  for (const auto& [thread, own] : turns) add_within(pieces, threads.at(thread), own);
  return pieces;
}

Pieces between_cells(const Batches& events, TimeSpan span) {
  Table ranges("ranges");
  for (const Batch* batch : events) {
    if (const Table* rows = batch->find("ranges")) ranges.append(*rows);
  }
  const Column& kind = ranges["kind"];
  ranges.keep_if([&](size_t row) { return kind.text(row) == "cell"; });
  if (!ranges.rows) return {};
  ranges.drop_replaced_rows();
  Pieces cells;
  for (size_t row = 0; row < ranges.rows; ++row) {
    cells.push_back(
        {ranges["start_ns"].value_or(row, 0), ranges["end_ns"].value_or(row, span.end)});
  }
  Division time(span);
  time.claim(std::move(cells));
  return time.rest(kBetweenCells);
}

Pieces account(const Batches& events, const std::map<int64_t, Pieces>& threads, TimeSpan span,
               int32_t main_thread) {
  Division time(span);
  Pieces kernels, copies, queued, of_others;
  add_pieces(kernels, events, "launches", kKernel);
  time.claim(std::move(kernels));
  add_pieces(copies, events, "copies", kCopy);
  time.claim(std::move(copies));
  for (const char* frame : {"launches", "copies"}) {
    add_pieces(queued, events, frame, kQueued, "return_ns", "start_ns");
  }
  time.claim(std::move(queued));
  if (threads.size() > 1) time.claim(of_feeding_threads(threads, events, span.start));
  if (threads.count(main_thread)) time.claim(threads.at(main_thread));
  for (const auto& [thread, pieces] : threads) {
    if (thread != main_thread) of_others.insert(of_others.end(), pieces.begin(), pieces.end());
  }
  time.claim(std::move(of_others));
  time.claim(between_cells(events, span));
  time.claim(time.rest(kUnknownPart));
  return std::move(time.claimed);
}

int8_t public_part(const Piece& piece, bool is_gpu_unseen) {
  if (is_gpu_unseen && piece.part != kBetweenCells) return kUnknownPart;
  if (piece.part < kInSync) return piece.part;
  if (piece.part == kInCopy) return piece.length() > sampler::kDispatchNs ? kHost : kLaunch;
  return piece.length() > kLongestStartNs ? kUnknownPart : kLaunch;
}

}  // namespace

void DroppedTime::add(const Batches& events, TimeSpan span, int32_t process, bool is_gpu_unseen) {
  span_ = {std::min(span_.start, span.start), span.end};
  std::map<int64_t, Pieces> threads;
  for (const auto& [thread, layers] : layers_by_thread(events)) {
    for (const Piece& piece : threads[thread] = of_thread(layers, span)) {
      if (piece.part == kCompile || piece.part >= kInSync) continue;
      totals_[{piece.part, piece.stack}].host_ns += piece.length();
    }
  }
  // On Linux the first thread has its process's id.
  for (const Piece& piece : account(events, threads, span, process)) {
    totals_[{public_part(piece, is_gpu_unseen), piece.stack}].duration_ns += piece.length();
  }
}

Table DroppedTime::rows(int32_t process) const {
  Table table("dropped_time");
  const std::vector<std::string>& parts = table.spec->columns[table.spec->index("part")].labels;
  for (const auto& [key, totals] : totals_) {
    size_t row = table.rows++;
    table["part"].set_text(row, parts[key.first]);
    if (key.second >= 0) table["stack_id"].set(row, key.second);
    table["duration_ns"].set(row, totals.duration_ns);
    table["host_ns"].set(row, totals.host_ns);
    table["start_ns"].set(row, span_.start);
    table["end_ns"].set(row, span_.end);
    table["process"].set(row, process);
  }
  return table;
}

int64_t busy_ns(const Batches& events) {
  Pieces work;
  for (const char* frame : {"launches", "copies"}) add_pieces(work, events, frame, kKernel);
  int64_t total = 0;
  for (const Piece& piece : apart(std::move(work))) total += piece.length();
  return total;
}

}  // namespace cudaviz
