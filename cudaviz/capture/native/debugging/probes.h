// What the opt-in checks do for every launch, where Python's bindings would cost them most.
#pragma once

#include <cstdint>
#include <string_view>
#include <utility>

namespace cudaviz::probes {

// Both go unrecorded, and return the driver's status. The kernel's one parameter is `argument`.
int launch(uintptr_t function, unsigned blocks, unsigned threads, uintptr_t stream,
           std::string_view argument);
int record(uintptr_t event, uintptr_t stream);

// The ids of a stream in the current context, and of its own context. They are kUnknown while it
// captures a graph, and for a thread without a context.
std::pair<int64_t, int64_t> stream_and_context(uintptr_t stream);

// Of every `step`th 4-byte word, weighted by its place. checks.cu works out the same on the GPU.
uint64_t fingerprint(uintptr_t address, size_t words, size_t step);

}  // namespace cudaviz::probes
