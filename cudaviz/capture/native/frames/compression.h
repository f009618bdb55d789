// zstd and zlib. Every Linux has both libraries, but few have the headers.
#pragma once

#include <cstddef>
#include <memory>
#include <new>
#include <string>
#include <string_view>

extern "C" {
struct ZSTD_CCtx;
ZSTD_CCtx* ZSTD_createCCtx();
size_t ZSTD_freeCCtx(ZSTD_CCtx*);
size_t ZSTD_compressCCtx(ZSTD_CCtx*, void* to, size_t room, const void* from, size_t size, int);
size_t ZSTD_compressBound(size_t size);
size_t ZSTD_decompress(void* to, size_t room, const void* from, size_t size);
unsigned ZSTD_isError(size_t result);
unsigned long crc32(unsigned long so_far, const unsigned char* bytes, unsigned size);
unsigned long compressBound(unsigned long size);
int compress2(char* to, unsigned long* room, const char* from, unsigned long size, int level);
}

namespace cudaviz {

inline std::string compressed(std::string_view content) {
  constexpr int kLevel = 1;
  thread_local std::unique_ptr<ZSTD_CCtx, size_t (*)(ZSTD_CCtx*)> context(ZSTD_createCCtx(),
                                                                          ZSTD_freeCCtx);
  size_t room = ZSTD_compressBound(content.size());
  std::unique_ptr<char[]> payload(new char[room]);
  if (!context) throw std::bad_alloc();
  size_t size =
      ZSTD_compressCCtx(context.get(), payload.get(), room, content.data(), content.size(), kLevel);
  if (ZSTD_isError(size)) throw std::bad_alloc();
  return {payload.get(), size};
}

inline std::string decompressed(std::string_view payload, size_t size) {
  std::string content(size, '\0');
  if (ZSTD_isError(ZSTD_decompress(content.data(), size, payload.data(), payload.size()))) {
    throw std::bad_alloc();
  }
  return content;
}

// For a browser, which has no zstd.
inline std::string deflated(std::string_view content) {
  constexpr int kLevel = 1;
  unsigned long size = compressBound(content.size());
  std::unique_ptr<char[]> payload(new char[size]);
  if (compress2(payload.get(), &size, content.data(), content.size(), kLevel)) {
    throw std::bad_alloc();
  }
  return {payload.get(), size};
}

inline uint32_t checksum(const void* bytes, size_t size) {
  return crc32(0, static_cast<const unsigned char*>(bytes), size);
}

}  // namespace cudaviz
