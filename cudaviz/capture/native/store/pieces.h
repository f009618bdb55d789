// Labelled spans of time, and dividing a span among them so that no moment counts twice.
#pragma once

#include <algorithm>

#include "frames/table.h"

namespace cudaviz {

struct Piece {
  int64_t start, end;
  int32_t stack = -1;
  int8_t part = 0;

  int64_t length() const { return end - start; }
};
using Pieces = std::vector<Piece>;

inline void put_in_order(Pieces& pieces) {
  auto is_earlier = [](const Piece& one, const Piece& other) { return one.start < other.start; };
  if (std::is_sorted(pieces.begin(), pieces.end(), is_earlier)) return;
  std::stable_sort(pieces.begin(), pieces.end(), is_earlier);
}

// In order, each cut to what it adds to those that began before it.
inline Pieces apart(Pieces pieces) {
  put_in_order(pieces);
  int64_t reach = INT64_MIN;
  auto kept = pieces.begin();
  for (Piece piece : pieces) {
    piece.start = std::max(piece.start, reach);
    if (piece.end <= piece.start) continue;
    reach = piece.end;
    *kept++ = piece;
  }
  pieces.erase(kept, pieces.end());
  return pieces;
}

// Adds what lies in some spans. Both those and the pieces must be apart and in order.
inline void add_within(Pieces& found, const Pieces& pieces, const Pieces& spans) {
  auto first = spans.begin();
  for (const Piece& piece : pieces) {
    while (first != spans.end() && first->end <= piece.start) ++first;
    for (auto span = first; span != spans.end() && span->start < piece.end; ++span) {
      found.push_back({std::max(piece.start, span->start), std::min(piece.end, span->end),
                       piece.stack, piece.part});
    }
  }
}

// A span of time that goes to whoever claims it first.
class Division {
 public:
  Pieces claimed;

  explicit Division(TimeSpan span) : span_(span), free_{{span.start, span.end}} {}

  void claim(Pieces pieces) {
    if (pieces.empty()) return;
    pieces = apart(std::move(pieces));
    add_within(claimed, pieces, free_);
    Pieces between, still_free;
    int64_t since = span_.start;
    for (const Piece& piece : pieces) {
      if (since < piece.start) between.push_back({since, piece.start});
      since = piece.end;
    }
    if (since < span_.end) between.push_back({since, span_.end});
    add_within(still_free, free_, between);
    free_ = std::move(still_free);
  }

  Pieces rest(int8_t part) const {
    Pieces pieces = free_;
    for (Piece& piece : pieces) piece.part = part;
    return pieces;
  }

 private:
  TimeSpan span_;
  Pieces free_;
};

}  // namespace cudaviz
