// Reads the calling thread's Python frames.
//
// Where the interpreter's layout is known this needs no GIL: only the thread itself changes its
// frames, and they keep their code objects alive.
#pragma once

#include <Python.h>

#if PY_VERSION_HEX < 0x030E0000 && !defined(Py_GIL_DISABLED)
#define CUDAVIZ_KNOWN_FRAMES
#define Py_BUILD_CORE
#include <internal/pycore_frame.h>
#undef Py_BUILD_CORE
#endif

namespace cudaviz {

// Calls `visit(code, instruction_offset)`, innermost frame first, until it returns false.
template <class Visit>
void walk_frames(Visit visit) {
  PyThreadState* thread = PyGILState_GetThisThreadState();
  if (!thread) return;
#ifdef CUDAVIZ_KNOWN_FRAMES
#if PY_VERSION_HEX >= 0x030D0000
  _PyInterpreterFrame* frame = thread->current_frame;
#else
  _PyInterpreterFrame* frame = thread->cframe->current_frame;
#endif
  for (; frame; frame = frame->previous) {
    // Such as the shims that the interpreter puts under calls from C and under `__init__`.
    if (_PyFrame_IsIncomplete(frame)) continue;
#if PY_VERSION_HEX >= 0x030D0000
    PyCodeObject* code = _PyFrame_GetCode(frame);
#else
    PyCodeObject* code = frame->f_code;
#endif
    int offset = _PyInterpreterFrame_LASTI(frame) * static_cast<int>(sizeof(_Py_CODEUNIT));
    if (!visit(code, offset)) return;
  }
#else
  PyGILState_STATE gil = PyGILState_Ensure();
  PyFrameObject* frame = PyThreadState_GetFrame(thread);
  while (frame) {
    PyCodeObject* code = PyFrame_GetCode(frame);
    bool more = visit(code, PyFrame_GetLasti(frame));
    Py_DECREF(code);
    Py_SETREF(frame, more ? PyFrame_GetBack(frame) : nullptr);
  }
  PyGILState_Release(gil);
#endif
}

}  // namespace cudaviz
