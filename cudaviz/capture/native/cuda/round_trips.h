// Tells whether an upload sends back what a download on the same thread brought, from a few words
// of each. Only the answer is recorded, never the words.
#pragma once

#include <cstddef>
#include <optional>

namespace cudaviz::round_trips {

void note_download(const void* host, size_t bytes);
// Nothing if the copy is too small to tell, or cannot be read.
std::optional<bool> note_upload(const void* host, size_t bytes);

}  // namespace cudaviz::round_trips
