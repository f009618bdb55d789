// Interns Python stacks as a tree of (caller, file, function, line).
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace cudaviz::stacks {

struct Stack {
  uint32_t id;  // 0 on a thread that runs no Python.
  bool inside_cudaviz;
};

struct Frame {
  uint32_t parent;
  std::string file, function;
  int line;
};

// The calling thread's stack. Works with or without the GIL.
Stack current();

// These need the GIL. Files under `package`, but not under `callers`, are cudaviz's own work,
// and their frames are left out.
void start(std::string package, std::string callers);
void stop();

// The frames that are new since the last call, in the order of their ids.
std::vector<Frame> take_new();
size_t bytes();

}  // namespace cudaviz::stacks
