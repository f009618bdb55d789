// Interns Python stacks as a tree of (caller, file, function, line).
#pragma once

#include <Python.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/peek.h"

namespace cudaviz::stacks {

struct Stack {
  uint32_t id;  // 0 on a thread that runs no Python.
  bool inside_cudaviz;
  // Where the user's innermost frame is in its bytecode. It falls when a line begins anew.
  int32_t instruction;
};

struct Sampled {
  uint32_t id;    // 0 if the table has no room for it.
  bool is_users;  // Whether any frame is.
};

// Whose code a file holds, by how its path starts.
struct Folders {
  // cudaviz's own work, whose frames are left out of the stacks of events.
  std::string package;
  // Within `package`: what runs the user's code, and what only passes a call on.
  std::vector<std::string> callers, go_betweens;
  // A file is the user's unless it is installed, or else if it is in `users`.
  std::vector<std::string> libraries, users;
};

struct Frame {
  uint32_t parent;
  std::string file, function;
  int line, function_line;
  bool is_in_users_file;
};

// Whether code from a string is most likely a library's, as the methods of a dataclass are.
bool names_generated_code(const std::string& function);

// Whether a stack that is inside cudaviz gets an id, and so takes room in the table.
enum class OwnWork { kept, skipped };

// The calling thread's stack. Works with or without the GIL.
Stack current(OwnWork own_work = OwnWork::kept);

// While it lasts, PyTorch's autograd threads work for the thread that made it, so their stacks
// begin with that one's. With loans of several stacks at once, nothing tells whose work is whose.
class Loan {
 public:
  Loan();
  ~Loan();
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
};

// Another thread's stack, with cudaviz's frames. Nothing if it changed while it was read. Only the
// main thread's gets an id without a frame of the user's.
std::optional<Sampled> of_thread(Peeker& memory, const PyThreadState* thread, bool is_main);

// These need the GIL.
void start(Folders folders);
void add_user_folder(std::string folder);
void stop();

// The frames that are new since the last call, in the order of their ids.
std::vector<Frame> take_new();
size_t bytes();

}  // namespace cudaviz::stacks
