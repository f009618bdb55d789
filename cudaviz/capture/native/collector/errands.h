// Runs cudaviz's Python beside the program without its noticing.
//
// The threads are unknown to `threading` and to whatever patches it, and take no signal. They exist
// only while there is something to do. Python's automatic garbage collection waits while one of
// them works, or else the program's finalisers would run there.
#pragma once

#include <Python.h>

#include <cstdint>
#include <memory>

namespace cudaviz {

// A Python function that is called when it is due, by one thread at a time.
class Errand : public std::enable_shared_from_this<Errand> {
 public:
  // With a descriptor, each call waits until that can be read. Needs the GIL.
  Errand(PyObject* function, int descriptor);

  // From any thread. The earliest of several times counts. False if no thread can take it.
  bool wake(int64_t after_ns = 0);
  // Whether it is now neither due nor running. Call it without the GIL.
  bool wait(int64_t patience_ns);
  // Lets go of the function. Needs the GIL.
  void close();

 private:
  friend struct ErrandPool;
  static constexpr int64_t kNever = INT64_MAX;

  PyObject* function_;
  const int descriptor_;
  int64_t due_ns_ = kNever;
  bool is_running_ = false, is_closed_ = false;
};

namespace errands {

bool is_own_thread();
// During a long errand, has the main thread collect the garbage that is due. From any thread.
void let_garbage_go();

// Needs the GIL.
void restart_in_forked_child();
// Python is about to end, and must not be entered again. Errands that are under way get a moment to
// finish. Call it without the GIL.
void stop_for_good();

}  // namespace errands
}  // namespace cudaviz
