#include "core/requests.h"

#include "core/array_types.h"
#include "core/journal.h"
#include "core/live_memory.h"
#include "core/stacks.h"

namespace cudaviz::requests {
namespace {

thread_local State state;

void describe(MemoryRecord& record, Wanted wanted) {
  // An array that is larger than the block is not the one that it is for.
  if (wanted.bytes != kUnknown && wanted.bytes <= record.bytes) {
    record.contents = wanted.contents;
    record.requested_bytes = wanted.bytes;
  }
  stacks::Stack stack = stacks::current();
  record.stack = stack.id;
  record.instruction = stack.instruction;
}

}  // namespace

Wanted array(const ssize_t* shape, size_t axes, std::string_view dtype, int64_t item_bytes) {
  int64_t bytes = item_bytes;
  for (size_t axis = 0; axis < axes; ++axis) {
    if (__builtin_mul_overflow(bytes, shape[axis], &bytes) || bytes <= 0) return {};
  }
  return {{array_types::intern(shape, axes, dtype, bytes), false}, bytes};
}

State& of_this_thread() { return located(state); }

void note_block(MemoryRecord block) {
  State& current = state;
  ++current.blocks;
  if (current.pool_depth) return;
  block.action = Action::alloc;
  describe(block, current.wanted);
  live_memory::add(block.addr, block);
}

void note_segment(MemoryRecord segment) {
  if (segment.action == Action::alloc) segment.action = Action::segment_alloc;
  segment.requested_bytes = segment.bytes;
  segment.stack = stacks::current().id;
  live_memory::add(segment.addr, segment);
}

void note_refusal(MemoryRecord request, RefusalRecord facts) {
  describe(request, state.wanted);
  facts.time_ns = live_memory::add_failure(request);
  facts.bytes = request.bytes;
  facts.stream = request.stream;
  facts.stack = request.stack;
  facts.thread = this_thread().id;
  facts.device = request.device;
  facts.pool = request.pool;
  refusals.add(facts);
  ++state.refusals;
}

}  // namespace cudaviz::requests
