// Redirects the calls that one loaded library makes through its import table. That needs none of
// its headers. Everything here needs the GIL.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace cudaviz {

class Imports {
 public:
  // A function of the library with this file name, or of those that it needs. Null if it has none.
  static void* find(const char* library, const char* symbol);

  // Sends the library's calls of the function whose symbol ends in `symbol` to `hook`, and leaves
  // the real one in `plain`. Returns false if it makes no such call.
  template <class Function>
  bool redirect(const char* library, std::string_view symbol, Function* hook, Function*& plain) {
    return redirect(library, symbol, reinterpret_cast<void*>(hook),
                    reinterpret_cast<void*&>(plain));
  }

  // Where another tool has since taken an entry, it still calls through ours.
  void restore();

 private:
  struct Entry {
    void **slot, *hook, *plain;
    bool is_read_only;
  };

  bool redirect(const char* library, std::string_view symbol, void* hook, void*& plain);
  static bool write(const Entry& entry, void* function);

  std::vector<Entry> entries_;
};

}  // namespace cudaviz
