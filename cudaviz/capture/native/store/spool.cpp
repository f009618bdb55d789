#include "store/spool.h"

#include <unistd.h>

#include "core/backlog.h"
#include "core/process.h"
#include "frames/arrow.h"
#include "frames/compression.h"

namespace cudaviz {
namespace {

constexpr int64_t kWriteEveryNs = 350'000'000;

struct __attribute__((packed)) ChunkHead {
  char tag[4];
  uint64_t length, unpacked_length;
  uint32_t payload_checksum, own_checksum;
};

std::string chunk_of(const Table& table) {
  std::string content = arrow::stream_of(arrow::frame_of(table)), payload = compressed(content);
  ChunkHead head{{'R', 'O', 'W', 'S'},
                 payload.size(),
                 content.size(),
                 checksum(payload.data(), payload.size()),
                 0};
  head.own_checksum = checksum(&head, offsetof(ChunkHead, own_checksum));
  return std::string(reinterpret_cast<const char*>(&head), sizeof head) + payload;
}

}  // namespace

void Spool::add(const Batch& batch) {
  std::lock_guard lock(rows_mutex_);
  rows_.add(batch);
}

void Spool::encode(bool only_if_due) {
  Batch rows;
  {
    std::lock_guard lock(rows_mutex_);
    bool is_due =
        rows_.rows() >= backlog::kWorthAStep || steady_ns() >= encoded_ns_ + kWriteEveryNs;
    if (!rows_.rows() || (only_if_due && !is_due)) return;
    std::swap(rows, rows_);
    encoded_ns_ = steady_ns();
  }
  // Stacks go first, so that a crash never leaves events whose stacks are missing.
  if (const Table* stacks = rows.find("stacks")) unwritten_ += chunk_of(*stacks);
  for (const auto& [name, table] : rows.tables) {
    if (table.rows && name != "stacks") unwritten_ += chunk_of(table);
  }
}

bool Spool::write() {
  std::lock_guard lock(file_mutex_);
  encode(true);
  // What the kernel has been given survives kill -9.
  while (descriptor_ >= 0 && !unwritten_.empty()) {
    // A daemon closes all descriptors, and its own next file may then get this number.
    struct stat now;
    bool is_ours = !fstat(descriptor_, &now) && now.st_dev == identity_.st_dev &&
                   now.st_ino == identity_.st_ino;
    ssize_t written = is_ours ? ::write(descriptor_, unwritten_.data(), unwritten_.size()) : -1;
    if (written < 0) {
      descriptor_ = -1;
      is_refused = true;
      return false;
    }
    unwritten_.erase(0, written);
  }
  return true;
}

void Spool::write_to(int descriptor) {
  std::lock_guard lock(file_mutex_);
  descriptor_ = descriptor;
  is_refused = false;
  fstat(descriptor, &identity_);
}

bool Spool::stop_writing() {
  std::lock_guard lock(file_mutex_);
  descriptor_ = -1;
  return is_refused;
}

std::string Spool::take_unwritten() {
  std::lock_guard lock(file_mutex_);
  encode(false);
  return std::exchange(unwritten_, {});
}

}  // namespace cudaviz
