// The kernels that were launched, each written to the journal once, and the launches that failed.
#pragma once

#include "core/records.h"
#include "cuda/driver_calls.h"

namespace cudaviz::functions {

struct Known {
  // It counts up from 1 in each recording.
  int32_t id = kUnknown;
  uint32_t name = 0;
};

// Both take a launch's parameter struct, after the call.
Known note_launch(const DriverCall& call, const void* parameters, const char* name, bool is_users);
// Only if `status` is one with which the driver refuses a launch's shape.
void note_refusal(const DriverCall& call, const void* parameters, const CallRecord& launch,
                  CUresult status);

void forget_module(CUmodule module);
void forget_handles();
void reset();

}  // namespace cudaviz::functions
