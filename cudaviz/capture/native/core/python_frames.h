// Reads Python's frames without the GIL.
//
// The public API needs the GIL. Waiting for that inside a CUDA call deadlocks with a thread that
// holds it and waits for the caller's lock, such as that of PyTorch's allocator. And a sampler
// that waited for it would never see a long C call that holds it.
#pragma once

#include <Python.h>

#define Py_BUILD_CORE
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>
#else
#include <internal/pycore_frame.h>
#endif
#undef Py_BUILD_CORE

#include <vector>

#include "core/peek.h"

namespace cudaviz {

constexpr size_t kMaxStackDepth = 256;
// A library's recursion may lie between a sample and the user's line.
constexpr size_t kMaxSampledDepth = 4096;

// Neither follows a pointer, so both serve for a copy of a frame.
inline PyCodeObject* code_of(_PyInterpreterFrame* frame) {
#if PY_VERSION_HEX >= 0x030E0000
  return reinterpret_cast<PyCodeObject*>(PyStackRef_AsPyObjectBorrow(frame->f_executable));
#elif PY_VERSION_HEX >= 0x030D0000
  return reinterpret_cast<PyCodeObject*>(frame->f_executable);
#else
  return frame->f_code;
#endif
}

inline auto& instruction_field(_PyInterpreterFrame* frame) {
#if PY_VERSION_HEX >= 0x030D0000
  return frame->instr_ptr;
#else
  return frame->prev_instr;
#endif
}

inline uintptr_t instruction_of(_PyInterpreterFrame* frame) {
  return reinterpret_cast<uintptr_t>(instruction_field(frame));
}

inline int offset_of(_PyInterpreterFrame* frame) {
  return static_cast<int>(instruction_of(frame) - reinterpret_cast<uintptr_t>(code_of(frame)) -
                          offsetof(PyCodeObject, co_code_adaptive));
}

// Of the calling thread. Only it changes its frames, and they keep their code objects alive.
inline _PyInterpreterFrame* innermost_frame() {
  PyThreadState* thread = PyGILState_GetThisThreadState();
#if PY_VERSION_HEX >= 0x030D0000
  return thread ? thread->current_frame : nullptr;
#else
  return thread ? thread->cframe->current_frame : nullptr;
#endif
}

// Calls `visit(code, instruction_offset)` for each of those, until it returns false.
template <class Visit>
void walk_frames(Visit visit) {
  for (auto* frame = innermost_frame(); frame; frame = frame->previous) {
    // Such as the shims that the interpreter puts under calls from C and under `__init__`.
    if (_PyFrame_IsIncomplete(frame)) continue;
    if (!visit(code_of(frame), offset_of(frame))) return;
  }
}

// Copies another thread's frames, innermost first. That thread runs on meanwhile, so they may be
// nonsense even if this succeeds.
inline bool copy_frames(Peeker& memory, const PyThreadState* thread,
                        std::vector<_PyInterpreterFrame>& frames) {
  frames.clear();
  memory.forget();
  _PyInterpreterFrame *next, frame;
#if PY_VERSION_HEX >= 0x030D0000
  if (!memory.read(&thread->current_frame, next)) return false;
#else
  _PyCFrame* c_frame;
  if (!memory.read(&thread->cframe, c_frame) || !memory.read(&c_frame->current_frame, next)) {
    return false;
  }
#endif
  for (size_t steps = 0; next && frames.size() < kMaxSampledDepth; next = frame.previous) {
    if (++steps > 2 * kMaxSampledDepth || !memory.read(next, frame)) return false;
    // The later owners are those of shims.
    if (frame.owner <= FRAME_OWNED_BY_FRAME_OBJECT) frames.push_back(frame);
  }
  return true;
}

// Whether a copied frame points into a live code object. Freeing one leaves 0 or a pointer in
// the place of its count of references.
inline bool is_sound(Peeker& memory, _PyInterpreterFrame* frame) {
  PyVarObject head;
  if (!memory.read(&code_of(frame)->ob_base, head) || head.ob_base.ob_type != &PyCode_Type) {
    return false;
  }
  Py_ssize_t references = Py_REFCNT(&head), unit = sizeof(_Py_CODEUNIT);
  return references > 0 && references <= UINT32_MAX && offset_of(frame) >= -unit &&
         offset_of(frame) < head.ob_size * unit;
}

}  // namespace cudaviz
