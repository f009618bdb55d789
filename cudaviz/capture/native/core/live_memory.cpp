#include "core/live_memory.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <unordered_map>

#include "core/block_index.h"
#include "core/journal.h"
#include "core/stacks.h"

namespace cudaviz::live_memory {
namespace {

constexpr size_t kMostSpareNodes = 16;

using Account = std::tuple<Pool, int, Level>;

struct Balance {
  int64_t addressed = 0;
  int64_t remainder = 0;
};

// With where it is counted, so that its free searches for nothing more.
struct Held {
  MemoryRecord record;
  Balance* balance;
};
using Live = std::unordered_map<uintptr_t, Held>;

struct Books {
  Live live[2];
  BlockIndex blocks;
  // Those of the latest frees, which spare the next allocations one of their own.
  std::vector<Live::node_type> spare_nodes;
  std::map<Account, Balance> balances;
  std::pair<const Account, Balance>* last_balance = nullptr;
  std::vector<MemoryRecord> changes;
  std::vector<OperandRecord> operands;
  int64_t last_time_ns = 0, last_block = 0;
};

LeafMutex& mutex = *new LeafMutex;
Books& books = *new Books;

// Changed only under the lock, and read without it.
std::atomic<int64_t> large_blocks{0};

void add_large_blocks(int64_t count) {
  large_blocks.store(large_blocks + count, std::memory_order_relaxed);
}

Level level_of(Action action) { return action == Action::alloc ? Level::block : Level::segment; }
Action allocating(Level level) {
  return level == Level::block ? Action::alloc : Action::segment_alloc;
}
Action freeing(Level level) {
  return level == Level::block ? Action::free_completed : Action::segment_free;
}

auto& live_at(Level level) { return books.live[static_cast<int>(level)]; }

HOT Balance& balance_of(const MemoryRecord& record, Level level) {
  Account account{record.pool, record.device, level};
  if (!books.last_balance || books.last_balance->first != account) {
    books.last_balance = &*books.balances.try_emplace(account).first;
  }
  return books.last_balance->second;
}

// The clock is read under the lock and never runs back, so row order is time order.
HOT const MemoryRecord& journal(MemoryRecord& record) {
  record.time_ns = books.last_time_ns = std::max(books.last_time_ns, now_ns());
  record.thread = this_thread().id;
  backlog::note(books.changes.size());
  append_record(books.changes, record);
  return record;
}

void number(MemoryRecord& record) {
  if (record.action == Action::alloc) record.block = ++books.last_block;
}

// NumPy makes a small block for every scalar, and no GPU is given those.
bool is_looked_up(const MemoryRecord& record) {
  return record.action == Action::alloc &&
         (record.device != kUnknown || record.bytes >= kSmallestOperandBytes);
}

// The owner's entry, and whether it is new.
HOT std::pair<Live::iterator, bool> put(Live& live, uintptr_t owner) {
  if (books.spare_nodes.empty()) return live.try_emplace(owner);
  books.spare_nodes.back().key() = owner;
  auto [entry, is_new, unused] = live.insert(std::move(books.spare_nodes.back()));
  books.spare_nodes.pop_back();
  return {entry, is_new};
}

HOT void keep(Held& held, const MemoryRecord& record) {
  held = {record, &balance_of(record, level_of(record.action))};
  held.balance->addressed += record.bytes;
  if (!is_looked_up(record)) return;
  books.blocks.add(held.record);
  if (record.bytes >= kSmallestOperandBytes) add_large_blocks(1);
}

HOT void stop_counting(const Held& held) {
  held.balance->addressed -= held.record.bytes;
  if (!is_looked_up(held.record)) return;
  books.blocks.remove(held.record);
  if (held.record.bytes >= kSmallestOperandBytes) add_large_blocks(-1);
}

HOT int64_t journal_free(Held& held, stacks::Stack stack) {
  stop_counting(held);
  MemoryRecord& record = held.record;
  bool is_mapped = record.action == Action::segment_map;
  record.action = is_mapped ? Action::segment_unmap : freeing(level_of(record.action));
  record.stack = stack.id;
  record.instruction = stack.instruction;
  return journal(record).bytes;
}

// The bytes that were freed, if any.
HOT std::optional<int64_t> release(uintptr_t owner, Level level, stacks::Stack stack) {
  auto freed = live_at(level).extract(owner);
  if (!freed) return std::nullopt;
  int64_t bytes = journal_free(freed.mapped(), stack);
  if (books.spare_nodes.size() < kMostSpareNodes) books.spare_nodes.push_back(std::move(freed));
  return bytes;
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
  for (const auto& [owner, held] : live_at(level)) found.push_back(held.record);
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

HOT void add(uintptr_t owner, MemoryRecord record) {
  std::lock_guard lock(mutex);
  auto [entry, is_new] = put(live_at(level_of(record.action)), owner);
  // Memory can go without a call that we see, as when its context is destroyed.
  if (!is_new) journal_free(entry->second, {0, false, kUnknown});
  number(record);
  keep(entry->second, journal(record));
}

HOT bool remove(uintptr_t owner, Level level) {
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
  auto [entry, is_new] = live_at(level_of(record.action)).try_emplace(owner);
  if (!is_new) return;
  number(record);
  keep(entry->second, record);
}

int64_t disown_block_at(int64_t address) {
  std::lock_guard lock(mutex);
  const MemoryRecord* block = books.blocks.around(address);
  auto found = block ? live_at(Level::block).find(block->addr) : live_at(Level::block).end();
  if (found == live_at(Level::block).end()) return 0;
  int64_t bytes = block->bytes;
  stop_counting(found->second);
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
  const MemoryRecord* block = books.blocks.around(address);
  return block ? std::optional(*block) : std::nullopt;
}

HOT void note_operands(const Addresses& addresses, OperandRecord use) {
  if (addresses.empty()) return;
  use.thread = this_thread().id;
  std::lock_guard lock(mutex);
  size_t earlier = books.operands.size();
  bool has_large = false;
  for (auto [address, argument, elements] : addresses) {
    const MemoryRecord* block = books.blocks.around(address);
    if (!block || (block->block == use.block && argument == use.argument)) continue;
    has_large |= block->bytes >= kSmallestOperandBytes;
    use.block = block->block;
    use.addr = block->addr;
    use.bytes = block->bytes;
    use.device = block->device;
    use.offset = address - block->addr;
    use.argument = argument;
    use.elements = elements;
    append_record(books.operands, use);
  }
  if (!has_large) books.operands.resize(earlier);
  backlog::note(books.operands.size());
}

bool has_large_block() { return large_blocks.load(std::memory_order_relaxed); }

void keep_those_in_blocks(Addresses& addresses, int64_t smallest_bytes) {
  std::lock_guard lock(mutex);
  auto is_outside = [&](Address address) {
    const MemoryRecord* block = books.blocks.around(address.value);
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
      bool matches = entry->second.record.pool == pool;
      if (matches) stop_counting(entry->second);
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
