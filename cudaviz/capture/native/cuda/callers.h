// Tells which allocator is taking memory from the driver, by the library that made the call.
#pragma once

#include <optional>
#include <string>

#include "core/records.h"

namespace cudaviz::callers {

struct Caller {
  // A part of the library's path.
  std::string library;
  Pool pool;
  bool is_host;
  // Whether it gives each array a stream-ordered allocation of its own, and tells nobody.
  bool takes_blocks;
};

void add(Caller caller);
void forget(Pool pool);

// From inside a driver call.
std::optional<Caller> of_this_call(bool is_host);

}  // namespace cudaviz::callers
