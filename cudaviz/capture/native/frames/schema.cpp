#include "frames/schema.h"

#include <stdexcept>

namespace cudaviz {

int FrameSpec::find(std::string_view column) const {
  for (size_t at = 0; at < columns.size(); ++at) {
    if (columns[at].name == column) return static_cast<int>(at);
  }
  return -1;
}

size_t FrameSpec::index(std::string_view column) const {
  if (int at = find(column); at >= 0) return at;
  throw std::out_of_range("The frame " + name + " has no column " + std::string(column) + ".");
}

namespace schema {
namespace {
std::vector<FrameSpec>& described = *new std::vector<FrameSpec>;
}

void describe(std::vector<FrameSpec> frames) {
  if (described.empty()) described = std::move(frames);
}

const FrameSpec& frame(std::string_view name) {
  for (const FrameSpec& each : described) {
    if (each.name == name) return each;
  }
  throw std::out_of_range("There is no frame " + std::string(name) + ".");
}

}  // namespace schema
}  // namespace cudaviz
