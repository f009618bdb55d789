// A driver call as CUPTI's callback hears it.
#pragma once

#include <cstring>

#include "core/process.h"
#include "core/stacks.h"
#include "cuda/correlations.h"
#include "cuda/driver_calls.h"
#include "cuda/handles.h"

namespace cudaviz {

// What a call's entry leaves for its exit. Driver calls do not nest.
struct Entered {
  uint32_t correlation;
  int64_t start_ns;
  CUcontext context;
  handles::Identity subject;
  bool captured, is_users, single_out, marker_before;
  bool made_context, loaded_module, is_runtime_call, is_timed;
  int64_t end_ns;
};

// With the calling thread's stack.
HOT inline CallRecord call_record(CallKind kind, handles::Identity subject, int32_t thread) {
  CallRecord record;
  record.kind = kind;
  record.context = subject.context;
  record.device = subject.device;
  record.thread = thread;
  record.stack = stacks::current().id;
  return record;
}

// At its entry or its exit.
struct HeardCall {
  const DriverCall& facts;
  const CUpti_CallbackData& data;
  Entered& entry;
  ThreadState& thread;

  template <class Value>
  Value argument(size_t offset = 0) const {
    Value value;
    std::memcpy(&value, static_cast<const char*>(data.functionParams) + offset, sizeof value);
    return value;
  }

  CUstream stream() const {
    CUstream handle = nullptr;
    if (facts.stream_at != kAbsent) handle = argument<CUstream>(facts.stream_at);
    if (facts.role == Role::launch_with_config) {
      if (auto* config = argument<const CUlaunchConfig*>()) handle = config->hStream;
    }
    return !handle && facts.per_thread ? CU_STREAM_PER_THREAD : handle;
  }

  int64_t event() const {
    return facts.event_at == kAbsent ? kUnknown : argument<intptr_t>(facts.event_at);
  }

  CUresult& result() const { return *static_cast<CUresult*>(data.functionReturnValue); }

  HOT CallRecord new_record(CallKind kind, handles::Identity subject) const {
    CallRecord record = call_record(kind, subject, thread.id);
    record.start_ns = entry.start_ns;
    record.end_ns = entry.end_ns;
    record.correlation = correlations::of_call(entry.correlation);
    return record;
  }
};

}  // namespace cudaviz
