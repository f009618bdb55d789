// The addresses that a driver call is given. `live_memory` says which blocks they lie in.
#pragma once

#include "core/live_memory.h"
#include "cuda/driver_calls.h"

namespace cudaviz::operands {

using live_memory::Addresses;

// Off where the driver cannot say how large a kernel's parameters are.
bool are_recorded();
// For measuring what they cost.
void allow(bool on);

// Each takes the call's parameter struct, after the call has succeeded.
Addresses of_call(const DriverCall& call, const void* parameters);
// Those in the data that an upload sends, as a table of pointers does.
Addresses in_upload(const void* host, size_t bytes);

// A graph's addresses are read when it is instantiated or updated, and are those of each replay.
Addresses remember_graph(CUgraphExec executable, CUgraph graph);
void forget_graph(CUgraphExec executable);

void reset();

}  // namespace cudaviz::operands
