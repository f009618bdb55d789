#include "core/live_memory.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <unordered_map>

#include "core/journal.h"
#include "core/stacks.h"

namespace cudaviz::live_memory {
namespace {

using Account = std::tuple<Pool, int, Level>;

struct Balance {
  int64_t addressed = 0;
  int64_t remainder = 0;
};

using Live = std::unordered_map<uintptr_t, MemoryRecord>;
using ByAddress = std::map<int64_t, const MemoryRecord*>;

struct Books {
  Live live[2];
  ByAddress blocks_by_address;
  // Those of the latest free, which spare the next allocation two of its own.
  Live::node_type spare_live;
  ByAddress::node_type spare_address;
  std::map<Account, Balance> balances;
  std::vector<MemoryRecord> changes;
  std::vector<OperandRecord> operands;
  int64_t last_time_ns = 0, last_block = 0;
};

LeafMutex& mutex = *new LeafMutex;
Books& books = *new Books;

std::atomic<size_t> large_blocks{0};

Level level_of(Action action) { return action == Action::alloc ? Level::block : Level::segment; }
Action allocating(Level level) {
  return level == Level::block ? Action::alloc : Action::segment_alloc;
}
Action freeing(Level level) {
  return level == Level::block ? Action::free_completed : Action::segment_free;
}

auto& live_at(Level level) { return books.live[static_cast<int>(level)]; }

Balance& balance_of(const MemoryRecord& record, Level level) {
  return books.balances[{record.pool, record.device, level}];
}

// The clock is read under the lock and never runs back, so row order is time order.
const MemoryRecord& journal(MemoryRecord& record) {
  record.time_ns = books.last_time_ns = std::max(books.last_time_ns, now_ns());
  record.thread = this_thread().id;
  backlog::note(books.changes.size());
  return books.changes.emplace_back(record);
}

void number(MemoryRecord& record) {
  if (record.action == Action::alloc) record.block = ++books.last_block;
}

// NumPy makes a small block for every scalar, and no GPU is given those.
bool is_looked_up(const MemoryRecord& record) {
  return record.action == Action::alloc &&
         (record.device != kUnknown || record.bytes >= kSmallestOperandBytes);
}

template <class Map>
auto& put(Map& map, typename Map::node_type& spare, typename Map::key_type key,
          const typename Map::mapped_type& value) {
  if (!spare) return map[key] = value;
  spare.key() = key;
  return map.insert(std::move(spare)).position->second = value;
}

void keep(uintptr_t owner, const MemoryRecord& record) {
  Level level = level_of(record.action);
  const MemoryRecord& kept = put(live_at(level), books.spare_live, owner, record);
  balance_of(record, level).addressed += record.bytes;
  if (!is_looked_up(kept)) return;
  put(books.blocks_by_address, books.spare_address, kept.addr, &kept);
  if (kept.bytes >= kSmallestOperandBytes) ++large_blocks;
}

void stop_counting(const MemoryRecord& kept, Level level) {
  balance_of(kept, level).addressed -= kept.bytes;
  if (!is_looked_up(kept)) return;
  if (kept.bytes >= kSmallestOperandBytes) --large_blocks;
  auto found = books.blocks_by_address.find(kept.addr);
  if (found != books.blocks_by_address.end() && found->second == &kept) {
    books.spare_address = books.blocks_by_address.extract(found);
  }
}

const MemoryRecord* block_around(int64_t address) {
  auto after = books.blocks_by_address.upper_bound(address);
  if (after == books.blocks_by_address.begin()) return nullptr;
  const MemoryRecord* block = std::prev(after)->second;
  return address < block->addr + block->bytes ? block : nullptr;
}

// The bytes that were freed, if any.
std::optional<int64_t> release(uintptr_t owner, Level level, stacks::Stack stack) {
  auto found = live_at(level).find(owner);
  if (found == live_at(level).end()) return std::nullopt;
  MemoryRecord record = found->second;
  stop_counting(found->second, level);
  books.spare_live = live_at(level).extract(found);
  record.action = record.action == Action::segment_map ? Action::segment_unmap : freeing(level);
  record.stack = stack.id;
  record.instruction = stack.instruction;
  return journal(record).bytes;
}

MemoryRecord remainder_record(const Account& account, Action action, int64_t bytes) {
  MemoryRecord record;
  record.pool = std::get<Pool>(account);
  record.device = static_cast<int16_t>(std::get<int>(account));
  record.action = action;
  record.bytes = bytes;
  record.inferred = true;
  return record;
}

void add_live(Level level, std::vector<MemoryRecord>& found) {
  for (const auto& [owner, record] : live_at(level)) found.push_back(record);
  for (const auto& [account, balance] : books.balances) {
    if (!balance.remainder || std::get<Level>(account) != level) continue;
    found.push_back(remainder_record(account, allocating(level), balance.remainder));
  }
}

// Hooks ask for their ids while the module loads, in no fixed order. A name never moves, so the
// collector may read one while another is added.
std::deque<std::string>& pool_names() {
  static auto& names = *new std::deque<std::string>;
  return names;
}
std::atomic<const std::string*> names_by_pool[256];

}  // namespace

Pool pool_id(const std::string& name) {
  auto& names = pool_names();
  auto id = static_cast<Pool>(std::find(names.begin(), names.end(), name) - names.begin());
  if (id == names.size()) names_by_pool[id] = &names.emplace_back(name);
  return id;
}

const std::string& pool_name(Pool pool) { return *names_by_pool[pool]; }

void add(uintptr_t owner, MemoryRecord record) {
  std::lock_guard lock(mutex);
  // Memory can go without a call that we see, as when its context is destroyed.
  release(owner, level_of(record.action), {0, false, kUnknown});
  number(record);
  keep(owner, journal(record));
}

bool remove(uintptr_t owner, Level level) {
  stacks::Stack stack = stacks::current();
  std::lock_guard lock(mutex);
  return release(owner, level, stack).has_value();
}

void unmap(uintptr_t address, int64_t bytes) {
  stacks::Stack stack = stacks::current();
  std::lock_guard lock(mutex);
  for (uintptr_t end = address + bytes; address < end;) {
    auto freed = release(address, Level::segment, stack);
    if (!freed) return;
    address += *freed;
  }
}

void adopt(uintptr_t owner, MemoryRecord record) {
  std::lock_guard lock(mutex);
  if (live_at(level_of(record.action)).count(owner)) return;
  number(record);
  keep(owner, record);
}

int64_t disown_block_at(int64_t address) {
  std::lock_guard lock(mutex);
  const MemoryRecord* block = block_around(address);
  auto found = block ? live_at(Level::block).find(block->addr) : live_at(Level::block).end();
  if (found == live_at(Level::block).end()) return 0;
  int64_t bytes = block->bytes;
  stop_counting(*block, Level::block);
  live_at(Level::block).erase(found);
  return bytes;
}

bool holds(uintptr_t owner, Level level) {
  std::lock_guard lock(mutex);
  return live_at(level).count(owner);
}

std::vector<MemoryRecord> segments() {
  std::vector<MemoryRecord> found;
  std::lock_guard lock(mutex);
  add_live(Level::segment, found);
  return found;
}

void set_total(Pool pool, int device, Level level, int64_t bytes, uint32_t stack) {
  std::lock_guard lock(mutex);
  Account account{pool, device, level};
  Balance& balance = books.balances[account];
  int64_t change = std::max<int64_t>(bytes - balance.addressed, 0) - balance.remainder;
  if (!change) return;
  balance.remainder += change;
  MemoryRecord record =
      remainder_record(account, change > 0 ? allocating(level) : freeing(level), std::abs(change));
  record.stack = stack;
  journal(record);
}

void remove_from_remainder(MemoryRecord freed, Level level) {
  freed.stack = stacks::current().id;
  freed.action = freeing(level);
  std::lock_guard lock(mutex);
  Balance& balance = balance_of(freed, level);
  if (balance.remainder < freed.bytes) return;
  balance.remainder -= freed.bytes;
  journal(freed);
}

int64_t add_failure(MemoryRecord record) {
  record.action = Action::oom;
  std::lock_guard lock(mutex);
  return journal(record).time_ns;
}

std::optional<MemoryRecord> block_at(int64_t address) {
  std::lock_guard lock(mutex);
  const MemoryRecord* block = block_around(address);
  return block ? std::optional(*block) : std::nullopt;
}

void note_operands(const Addresses& addresses, OperandRecord use) {
  if (addresses.empty()) return;
  use.thread = this_thread().id;
  std::lock_guard lock(mutex);
  size_t earlier = books.operands.size();
  bool has_large = false;
  for (auto [address, argument, elements] : addresses) {
    const MemoryRecord* block = block_around(address);
    if (!block || (block->block == use.block && argument == use.argument)) continue;
    has_large |= block->bytes >= kSmallestOperandBytes;
    use.block = block->block;
    use.addr = block->addr;
    use.bytes = block->bytes;
    use.device = block->device;
    use.offset = address - block->addr;
    use.argument = argument;
    use.elements = elements;
    books.operands.push_back(use);
  }
  if (!has_large) books.operands.resize(earlier);
  backlog::note(books.operands.size());
}

bool has_large_block() { return large_blocks.load(std::memory_order_relaxed); }

void keep_those_in_blocks(Addresses& addresses, int64_t smallest_bytes) {
  std::lock_guard lock(mutex);
  auto is_outside = [&](Address address) {
    const MemoryRecord* block = block_around(address.value);
    return !block || block->bytes < smallest_bytes;
  };
  addresses.erase(std::remove_if(addresses.begin(), addresses.end(), is_outside), addresses.end());
}

void take(bool with_live, Taken& taken) {
  taken.live = std::vector<MemoryRecord>();
  std::lock_guard lock(mutex);
  exchange_records(books.changes, taken.changes);
  exchange_records(books.operands, taken.operands);
  if (!with_live) return;
  for (Level level : {Level::block, Level::segment}) add_live(level, taken.live);
}

void forget(Pool pool) {
  std::lock_guard lock(mutex);
  for (Level level : {Level::block, Level::segment}) {
    auto& live = live_at(level);
    for (auto entry = live.begin(); entry != live.end();) {
      bool matches = entry->second.pool == pool;
      if (matches) stop_counting(entry->second, level);
      entry = matches ? live.erase(entry) : std::next(entry);
    }
  }
}

void reset() {
  std::lock_guard lock(mutex);
  books = {};
  large_blocks = 0;
}

}  // namespace cudaviz::live_memory
