// Tells whether an upload sends what the same thread lately fetched or sent, from a few words of
// each copy. Only the answer is recorded, never the words.
#pragma once

#include <cstddef>
#include <optional>

namespace cudaviz::round_trips {

struct Upload {
  bool is_returning, is_repeated;
};

void note_download(const void* host, size_t bytes);
// Nothing if the copy is too small to tell, or cannot be read.
std::optional<Upload> note_upload(const void* host, size_t bytes);

}  // namespace cudaviz::round_trips
