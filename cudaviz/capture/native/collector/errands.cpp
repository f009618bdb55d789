#include "collector/errands.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <exception>
#include <system_error>
#include <utility>
#include <vector>

#include "collector/garbage.h"
#include "core/process.h"

namespace cudaviz {
namespace {

constexpr std::chrono::seconds kPatienceAtExit{1};

thread_local bool is_errand_thread;
std::terminate_handler usual_terminate;

// Before 3.14, Python ends a thread that asks for the GIL at exit by unwinding its stack. That
// aborts the process if a C++ destructor asked, as in `numpy.unique`. 3.14 lets the thread sleep.
[[noreturn]] void sleep_or_terminate() {
  while (is_errand_thread && !Py_IsInitialized()) pause();
  usual_terminate();
  std::abort();
}

// `threading.current_thread()` lists its caller for good, where `enumerate` would find it.
bool leave_threading() {
  PyObject* threading = PyDict_GetItemString(PyImport_GetModuleDict(), "threading");
  PyObject* listed = threading ? PyObject_GetAttrString(threading, "_active") : nullptr;
  PyObject* own = PyLong_FromUnsignedLong(PyThread_get_thread_ident());
  bool was_listed = listed && own && PyDict_DelItem(listed, own) == 0;
  PyErr_Clear();
  Py_XDECREF(listed);
  Py_XDECREF(own);
  return was_listed;
}

}  // namespace

struct ErrandPool {
  std::mutex mutex;
  std::condition_variable changed;
  // Those that are due, now or later, or running.
  std::vector<std::shared_ptr<Errand>> listed;
  size_t threads = 0, threads_in_python = 0;
  bool is_stopped = false;

  // The next that can run, once it is due. Null if this thread is one too many.
  std::shared_ptr<Errand> next(bool may_end) {
    for (std::unique_lock lock(mutex);;) {
      if (may_end && (threads > listed.size() || is_stopped)) {
        --threads;
        return nullptr;
      }
      std::shared_ptr<Errand> first;
      for (const auto& errand : listed) {
        if (!errand->is_running_ && (!first || errand->due_ns_ < first->due_ns_)) first = errand;
      }
      if (!first || is_stopped) {
        changed.wait(lock);
      } else if (int64_t rest_ns = first->due_ns_ - steady_ns(); rest_ns > 0) {
        changed.wait_for(lock, std::chrono::nanoseconds(rest_ns));
      } else {
        first->due_ns_ = Errand::kNever;
        first->is_running_ = true;
        return first;
      }
    }
  }

  // The mutex must be held.
  void unlist_if_done(Errand* errand) {
    auto is_it = [&](const auto& each) { return each.get() == errand; };
    if (!errand->is_running_ && errand->due_ns_ == Errand::kNever) {
      listed.erase(std::remove_if(listed.begin(), listed.end(), is_it), listed.end());
    }
    changed.notify_all();
  }

  bool may_enter_python() {
    std::lock_guard lock(mutex);
    return !is_stopped;
  }

  bool enter_python() {
    std::lock_guard lock(mutex);
    threads_in_python += !is_stopped;
    return !is_stopped;
  }

  // Python ends a thread that asks for the GIL at exit, so no destructor here may ask for it.
  void serve() {
    is_errand_thread = true;
    ++this_thread().quiet;
    // A library that has asked for this thread may keep a socket for it, as ipykernel does. Such a
    // thread stays, or each errand would leave one behind.
    PyThreadState* kept = nullptr;
    while (std::shared_ptr<Errand> errand = next(!kept)) {
      pollfd readable{errand->descriptor_, POLLIN, 0};
      if (readable.fd >= 0) poll(&readable, 1, -1);
      bool has_entered = enter_python();
      if (has_entered) {
        kept ? PyEval_RestoreThread(kept) : static_cast<void>(PyGILState_Ensure());
        garbage::hold();
        if (PyObject* function = Py_XNewRef(errand->function_)) {
          PyObject* result = PyObject_CallNoArgs(function);
          if (!result) PyErr_WriteUnraisable(function);
          Py_XDECREF(result);
          Py_DECREF(function);
        }
        bool stays = leave_threading() || kept;
        if (!stays) PyThreadState_Clear(PyThreadState_Get());
        garbage::release();
        stays ? static_cast<void>(kept = PyEval_SaveThread()) : PyThreadState_DeleteCurrent();
      }
      std::lock_guard lock(mutex);
      threads_in_python -= has_entered;
      errand->is_running_ = false;
      unlist_if_done(errand.get());
    }
  }
};

namespace {
ErrandPool* pool = new ErrandPool;
}

Errand::Errand(PyObject* function, int descriptor)
    : function_(Py_XNewRef(function)), descriptor_(descriptor) {}

bool Errand::wake(int64_t after_ns) {
  std::lock_guard lock(pool->mutex);
  if (pool->is_stopped || is_closed_) return false;
  auto& listed = pool->listed;
  if (!std::count(listed.begin(), listed.end(), shared_from_this())) {
    if (pool->threads <= listed.size()) {
      try {
        pthread_detach(start_thread("cudaviz errand", [own = pool] { own->serve(); }));
      } catch (const std::system_error&) {
        return false;
      }
      ++pool->threads;
    }
    listed.push_back(shared_from_this());
  }
  due_ns_ = std::min(due_ns_, steady_ns() + after_ns);
  pool->changed.notify_all();
  return true;
}

bool Errand::wait(int64_t patience_ns) {
  std::unique_lock lock(pool->mutex);
  auto& listed = pool->listed;
  return pool->changed.wait_for(lock, std::chrono::nanoseconds(patience_ns), [&] {
    return pool->is_stopped || !std::count(listed.begin(), listed.end(), shared_from_this());
  });
}

void Errand::close() {
  {
    std::lock_guard lock(pool->mutex);
    is_closed_ = true;
    due_ns_ = kNever;
    pool->unlist_if_done(this);
  }
  Py_CLEAR(function_);
}

namespace errands {

bool is_own_thread() { return is_errand_thread; }

void let_garbage_go() {
  if (!pool->may_enter_python() || !garbage::ask_main_thread_if_overdue()) return;
  // Python 3.11 notices the request only once the main thread has had to give up the GIL.
  std::make_shared<Errand>(nullptr, -1)->wake();
}

void restart_in_forked_child() {
  pool = new ErrandPool;
  garbage::release_all();
}

void stop_for_good() {
  std::unique_lock lock(pool->mutex);
  if (std::exchange(pool->is_stopped, true)) return;
  pool->changed.notify_all();
  if (!pool->changed.wait_for(lock, kPatienceAtExit, [] { return !pool->threads_in_python; })) {
    usual_terminate = std::set_terminate(sleep_or_terminate);
  }
}

}  // namespace errands
}  // namespace cudaviz
