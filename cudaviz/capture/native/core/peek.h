// Reads memory of this process that another thread may be changing or freeing. The kernel does the
// copying, so a bad address is an error and not a crash.
#pragma once

#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace cudaviz {

// Fills `out` from `count` places. errno says why not.
inline bool peek(pid_t process, const iovec* places, size_t count, void* out, size_t bytes) {
  iovec local{out, bytes};
  return process_vm_readv(process, &local, 1, places, count, 0) == static_cast<ssize_t>(bytes);
}

// For many small reads close together. It keeps each page as it was when first read.
class Peeker {
 public:
  void forget() { used_ = 0; }

  template <class Value>
  bool read(const Value* address, Value& out) {
    auto at = reinterpret_cast<uintptr_t>(address);
    auto* to = reinterpret_cast<char*>(&out);
    for (size_t left = sizeof out; left;) {
      size_t offset = at % kPageBytes, bytes = std::min(left, kPageBytes - offset);
      const Page* page = page_at(at - offset);
      if (!page) return false;
      std::memcpy(to, page->bytes + offset, bytes);
      at += bytes, to += bytes, left -= bytes;
    }
    return true;
  }

 private:
  static constexpr size_t kPageBytes = 4096, kPages = 8;

  struct Page {
    uintptr_t address;
    char bytes[kPageBytes];
  };

  const Page* page_at(uintptr_t address) {
    for (size_t index = 0; index < std::min(used_, kPages); ++index) {
      if (pages_[index].address == address) return &pages_[index];
    }
    Page& page = pages_[used_++ % kPages];
    iovec place{reinterpret_cast<void*>(page.address = address), kPageBytes};
    if (peek(process_, &place, 1, page.bytes, kPageBytes)) return &page;
    forget();
    return nullptr;
  }

  pid_t process_ = getpid();
  Page pages_[kPages];
  size_t used_ = 0;
};

}  // namespace cudaviz
