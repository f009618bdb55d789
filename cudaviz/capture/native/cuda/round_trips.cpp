#include "cuda/round_trips.h"

#include <algorithm>
#include <array>

#include "core/peek.h"

namespace cudaviz::round_trips {
namespace {

constexpr size_t kPlaces = 4, kWordsAPlace = 4, kSmallestBytes = 256, kRemembered = 16;

using Words = std::array<uint64_t, kPlaces * kWordsAPlace>;

struct Seen {
  const void* host;
  size_t bytes;
  Words words;
  // False if other data may well look the same, as constant data that the GPU left unchanged does.
  bool is_telling;
};

struct Recent {
  Seen copies[kRemembered];
  size_t count;

  void add(const Seen& seen) { copies[count++ % kRemembered] = seen; }
};
thread_local Recent uploads, downloads;

// The driver also takes a device's address for the host's, which only the kernel may try to read.
std::optional<Seen> look_at(const void* host, size_t bytes) {
  if (bytes < kSmallestBytes) return std::nullopt;
  Seen seen{host, bytes, {}, true};
  iovec places[kPlaces];
  for (size_t index = 0; index < kPlaces; ++index) {
    // At odd shares of the length, so that they do not all start a row of a matrix.
    size_t word = bytes / sizeof(uint64_t) * (5 * index + 2) / 23;
    places[index] = {const_cast<char*>(static_cast<const char*>(host)) + word * sizeof(uint64_t),
                     kWordsAPlace * sizeof(uint64_t)};
  }
  if (!peek(getpid(), places, kPlaces, &seen.words, sizeof seen.words)) return std::nullopt;
  return seen;
}

// The host may have changed a part, such as a border. Zeros are in too much data to count.
bool is_same_data(const Seen& download, const Seen& upload) {
  if (download.bytes != upload.bytes) return false;
  size_t filled = 0, equal = 0;
  for (size_t index = 0; index < upload.words.size(); ++index) {
    if (!download.words[index] && !upload.words[index]) continue;
    ++filled;
    equal += download.words[index] == upload.words[index];
  }
  return 2 * equal >= filled && (download.host == upload.host || (filled && download.is_telling));
}

bool is_constant(const Words& words) {
  return std::equal(words.begin() + 1, words.end(), words.begin());
}

// New data may look the same if it is constant or mostly zeros.
bool is_repeated(const Seen& upload) {
  const Words& words = upload.words;
  auto zeros = static_cast<size_t>(std::count(words.begin(), words.end(), uint64_t{0}));
  if (is_constant(words) || 2 * zeros > words.size()) return false;
  return std::any_of(std::begin(uploads.copies), std::end(uploads.copies), [&](const Seen& each) {
    return each.bytes == upload.bytes && each.words == words;
  });
}

}  // namespace

void note_download(const void* host, size_t bytes) {
  std::optional<Seen> seen = look_at(host, bytes);
  if (!seen) return;
  const Words& words = seen->words;
  if (is_constant(words)) {
    for (const Seen& upload : uploads.copies) seen->is_telling &= upload.words != words;
  }
  downloads.add(*seen);
}

std::optional<Upload> note_upload(const void* host, size_t bytes) {
  std::optional<Seen> seen = look_at(host, bytes);
  if (!seen) return std::nullopt;
  Upload upload{false, is_repeated(*seen)};
  uploads.add(*seen);
  for (Seen& download : downloads.copies) {
    if (!is_same_data(download, *seen)) continue;
    download = {};
    upload.is_returning = true;
    break;
  }
  return upload;
}

}  // namespace cudaviz::round_trips
