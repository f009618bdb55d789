// The blocks and segments that are live, and the journal of their changes. One lock covers both,
// so a copy of what is live belongs to an exact place in the journal.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/records.h"

namespace cudaviz::live_memory {

// The number that stands for a pool's name in this process. The first needs the GIL.
Pool pool_id(const std::string& name);
const std::string& pool_name(Pool pool);

// `owner` identifies the memory until it is freed: the Python object that holds it, or its address.
// The record's action is alloc, segment_alloc or segment_map; its time and thread are filled in.
void add(uintptr_t owner, MemoryRecord record);
// Whether `owner` held anything at that level.
bool remove(uintptr_t owner, Level level);
// Removes the mappings that lie end to end from `address`.
void unmap(uintptr_t address, int64_t bytes);

// Notes memory that is older than the recording, without an event.
void adopt(uintptr_t owner, MemoryRecord record);
// Forgets the block around an address, without an event, if it is known by its own address and so
// is not CuPy's. Returns its bytes.
int64_t disown_block_at(int64_t address);
bool holds(uintptr_t owner, Level level);

// The live segments, and what each pool has beside them as a remainder.
std::vector<MemoryRecord> segments();

// Whatever part of a pool's own figure no known address explains is kept as one inferred remainder.
void set_total(Pool pool, int device, Level level, int64_t bytes, uint32_t stack = 0);
// Frees older memory whose address was never learnt, if the remainder covers it.
void remove_from_remainder(MemoryRecord freed, Level level);

// Journals a failed request and returns its time.
int64_t add_failure(MemoryRecord record);

// The live block that `address` lies in. Small blocks of the host's are not looked up.
std::optional<MemoryRecord> block_at(int64_t address);

struct Address {
  int64_t value;
  int16_t argument;
  int64_t elements = kUnknown;
};
using Addresses = std::vector<Address>;

// Journals `use` once for each argument's block, unless all of them are small.
void note_operands(const Addresses& addresses, OperandRecord use);
// Without one there is nothing to journal. It takes no lock.
bool has_large_block();
void keep_those_in_blocks(Addresses& addresses, int64_t smallest_bytes);

struct Taken {
  std::vector<MemoryRecord> changes;
  std::vector<MemoryRecord> live;
  std::vector<OperandRecord> operands;
};
// The memory of `taken` is used again.
void take(bool with_live, Taken& taken);
void forget(Pool pool);
void reset();

}  // namespace cudaviz::live_memory
