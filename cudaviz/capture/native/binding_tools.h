// What the files that bind the recorder to Python share.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <future>
#include <optional>

#include "core/process.h"

namespace cudaviz {

// The array takes the records over, without a copy.
template <class Record>
pybind11::array_t<Record> as_array(std::vector<Record> records) {
  using Records = std::vector<Record>;
  auto* kept = new Records(std::move(records));
  pybind11::capsule owner(kept, [](void* each) { delete static_cast<Records*>(each); });
  return pybind11::array_t<Record>(kept->size(), kept->data(), owner);
}

// At exit Python ends a thread that asks for the GIL. In the destructor of pybind11's guard, that
// would abort the process.
template <class Work>
auto without_gil(Work work) {
  std::packaged_task<decltype(work())()> task(std::move(work));
  PyThreadState* thread = PyEval_SaveThread();
  task();
  PyEval_RestoreThread(thread);
  return task.get_future().get();
}

// Calls `has_ended(patience_ns)` without the GIL until it is true, and raises for Ctrl-C.
template <class HasEnded>
bool wait_interruptibly(HasEnded has_ended, std::optional<double> timeout_s) {
  constexpr int64_t kBetweenLooksNs = 50'000'000;
  int64_t deadline_ns =
      timeout_s ? steady_ns() + static_cast<int64_t>(*timeout_s * 1e9) : INT64_MAX;
  do {
    int64_t patience_ns = std::clamp<int64_t>(deadline_ns - steady_ns(), 0, kBetweenLooksNs);
    if (without_gil([&] { return has_ended(patience_ns); })) return true;
    if (PyErr_CheckSignals()) throw pybind11::error_already_set();
  } while (steady_ns() < deadline_ns);
  return false;
}

}  // namespace cudaviz
