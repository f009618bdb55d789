// Turns the interned frames into rows of `stacks`, and reads the user's lines and files.
#pragma once

#include <set>

#include "core/stacks.h"
#include "frames/table.h"

namespace cudaviz {

// A line of the user's code.
struct Place {
  std::string file;
  int line;
  // If not, only Python may know it, as with a notebook's cell.
  bool is_on_disk;
};

class Places {
 public:
  // Returns the places that are new.
  std::vector<Place> add(const std::vector<stacks::Frame>& frames, Batch& batch);

 private:
  struct Node {
    // The innermost frame of the user's at or above this one.
    uint32_t site;
    bool is_string;
  };

  uint32_t site_of(const stacks::Frame& frame, uint32_t id) const;
  void read(const std::string& file, const std::vector<Place*>& places, Batch& batch);

  // By id. The first stands for none.
  std::vector<Node> nodes_{{0, false}};
  std::set<std::pair<std::string, int>> seen_;
  std::set<std::string> files_with_text_;
  size_t text_bytes_ = 0;
};

}  // namespace cudaviz
