#include "cuda/activity.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <unordered_map>
#include <utility>

#include "core/journal.h"
#include "cuda/correlations.h"

namespace cudaviz::activity {
namespace {

// CONCURRENT_KERNEL, since plain KERNEL would serialise the GPU. MEMCPY2 is the peer copy.
constexpr CUpti_ActivityKind kKinds[] = {
    CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL,
    CUPTI_ACTIVITY_KIND_MEMCPY,
    CUPTI_ACTIVITY_KIND_MEMCPY2,
    CUPTI_ACTIVITY_KIND_MEMSET,
};

// One unfinished record holds its whole buffer back, and a launch that needs a new buffer waits
// some 70 µs for CUPTI's thread. So buffers follow the rate of finished work: small ones keep slow
// kernels live, large ones keep quick kernels cheap.
constexpr size_t kMinBufferBytes = 4 << 10, kMaxPromptBufferBytes = 512 << 10,
                 kMaxBufferBytes = 1 << 20;
constexpr size_t kBuffersAPeriod = 2, kIdleBuffersOfASize = 2;

std::atomic<size_t> most_buffer_bytes{kMaxPromptBufferBytes};
std::atomic<size_t> buffer_bytes{kMinBufferBytes};
std::atomic<size_t> bytes_this_period{0};
std::atomic<size_t> lost{0};
std::atomic<size_t> most_lent_bytes{SIZE_MAX};

// Held around CUPTI's calls, so that none is a flush of a CUPTI that has gone or is lent.
std::mutex* flush_mutex = new std::mutex;
bool is_enabled;

[[maybe_unused]] const int activity_fork_handler = pthread_atfork(nullptr, nullptr, [] {
  flush_mutex = new std::mutex;
  is_enabled = false;
});

// After another profiler has run, a buffer that comes back may be one of its own.
LeafMutex& lent_mutex = *new LeafMutex;
std::unordered_map<uint8_t*, size_t>& lent_buffers = *new std::unordered_map<uint8_t*, size_t>;
// What was lent before CUPTI was last enabled may never come back.
size_t lent_bytes, lent_earlier_bytes;
// Buffers are used again, since new memory would fault in page by page inside the user's launches.
std::unordered_multimap<size_t, uint8_t*>& idle_buffers =
    *new std::unordered_multimap<size_t, uint8_t*>;

// These are the oldest layouts in CUDA 12. Later ones only add fields at the end.
using Kernel = CUpti_ActivityKernel9;
using Copy = CUpti_ActivityMemcpy5;
using PeerCopy = CUpti_ActivityMemcpyPtoP4;
using Memset = CUpti_ActivityMemset4;

template <class Source>
ActivityRecord common_fields(const Source& source, ActivityKind kind) {
  ActivityRecord record{};
  record.kind = kind;
  record.start_ns = static_cast<int64_t>(source.start);
  record.end_ns = static_cast<int64_t>(source.end);
  record.correlation = correlations::of_work(source.correlationId);
  record.stream = source.streamId;
  record.context = source.contextId;
  record.device = source.deviceId;
  record.graph = source.graphId;
  return record;
}

ActivityRecord from_kernel(const Kernel& kernel, uint32_t name) {
  ActivityRecord record = common_fields(kernel, ActivityKind::kernel);
  record.name = name;
  record.grid_id = kernel.gridId;
  record.grid_x = kernel.gridX;
  record.grid_y = kernel.gridY;
  record.grid_z = kernel.gridZ;
  record.block_x = kernel.blockX;
  record.block_y = kernel.blockY;
  record.block_z = kernel.blockZ;
  record.shared_bytes = kernel.staticSharedMemory + kernel.dynamicSharedMemory;
  record.registers = kernel.registersPerThread;
  return record;
}

template <class Source>
ActivityRecord from_copy(const Source& copy) {
  ActivityRecord record = common_fields(copy, ActivityKind::copy);
  record.bytes = static_cast<int64_t>(copy.bytes);
  record.copy_kind = copy.copyKind;
  record.pageable = copy.srcKind == CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE ||
                    copy.dstKind == CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE;
  return record;
}

ActivityRecord from_peer_copy(const PeerCopy& copy) {
  ActivityRecord record = from_copy(copy);
  record.copy_kind = kPeerCopy;
  record.source_device = copy.srcDeviceId;
  record.source_context = copy.srcContextId;
  record.target_device = copy.dstDeviceId;
  record.target_context = copy.dstContextId;
  return record;
}

ActivityRecord from_memset(const Memset& memset) {
  ActivityRecord record = common_fields(memset, ActivityKind::copy);
  record.copy_kind = kMemset;
  record.bytes = static_cast<int64_t>(memset.bytes);
  return record;
}

// The records of one buffer.
class Decoded {
 public:
  std::vector<ActivityRecord> records;

  void add(const CUpti_Activity* record) {
    switch (record->kind) {
      case CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL: {
        const auto& kernel = *reinterpret_cast<const Kernel*>(record);
        auto [name, is_new] = names_.try_emplace(kernel.name);
        if (is_new && kernel.name) name->second = names::intern(kernel.name);
        return records.push_back(from_kernel(kernel, name->second));
      }
      case CUPTI_ACTIVITY_KIND_MEMCPY:
        return records.push_back(from_copy(*reinterpret_cast<const Copy*>(record)));
      case CUPTI_ACTIVITY_KIND_MEMCPY2:
        return records.push_back(from_peer_copy(*reinterpret_cast<const PeerCopy*>(record)));
      case CUPTI_ACTIVITY_KIND_MEMSET:
        return records.push_back(from_memset(*reinterpret_cast<const Memset*>(record)));
      default:
        return;
    }
  }

 private:
  // The records of one kernel share its name.
  std::unordered_map<const char*, uint32_t> names_;
};

size_t buffer_size_for(size_t finished_bytes) {
  size_t bytes = kMinBufferBytes;
  while (bytes < most_buffer_bytes && bytes * 2 * kBuffersAPeriod <= finished_bytes) bytes *= 2;
  return bytes;
}

void note_lent(size_t bytes) {
  lent_bytes = bytes;
  lent_earlier_bytes = std::min(lent_earlier_bytes, bytes);
  backlog::set(backlog::kQueuedWork, bytes - lent_earlier_bytes > most_lent_bytes);
}

void CUPTIAPI give_buffer(uint8_t** buffer, size_t* bytes, size_t* max_records) {
  // Nobody would empty it in a forked child. Without a buffer CUPTI drops the records.
  *bytes = recording ? buffer_bytes.load() : 0;
  *buffer = nullptr;
  *max_records = 0;
  if (!*bytes) return;
  std::lock_guard lock(lent_mutex);
  auto idle = idle_buffers.extract(*bytes);
  *buffer = idle ? idle.mapped() : static_cast<uint8_t*>(std::calloc(1, *bytes));
  lent_buffers[*buffer] = *bytes;
  note_lent(lent_bytes + *bytes);
}

// 0 if the buffer is not ours.
size_t take_back(uint8_t* buffer) {
  std::lock_guard lock(lent_mutex);
  auto lent = lent_buffers.extract(buffer);
  if (!lent) return 0;
  note_lent(lent_bytes - lent.mapped());
  return lent.mapped();
}

void put_aside(uint8_t* buffer, size_t bytes) {
  // Another profiler may have told CUPTI that buffers come empty.
  std::memset(buffer, 0, bytes);
  std::lock_guard lock(lent_mutex);
  if (idle_buffers.count(bytes) < kIdleBuffersOfASize) {
    idle_buffers.emplace(bytes, buffer);
  } else {
    std::free(buffer);
  }
}

void CUPTIAPI take_buffer(CUcontext context, uint32_t stream, uint8_t* buffer, size_t,
                          size_t used) {
  size_t bytes = take_back(buffer);
  if (!bytes) return;
  if (recording && used) {
    CUpti_Activity* record = nullptr;
    Decoded decoded;
    while (!cupti.cuptiActivityGetNextRecord(buffer, used, &record)) decoded.add(record);
    activities.add(decoded.records);
    buffer_bytes = std::max(buffer_bytes.load(), buffer_size_for(bytes_this_period += used));
  }
  if (size_t dropped; !cupti.cuptiActivityGetNumDroppedRecords(context, stream, &dropped)) {
    lost += dropped;
  }
  put_aside(buffer, bytes);
}

uint64_t CUPTIAPI timestamp() { return static_cast<uint64_t>(now_ns()); }

}  // namespace

CUptiResult enable() {
  std::lock_guard lock(*flush_mutex);
  SignalsBlocked for_its_worker;
  {
    std::lock_guard counting(lent_mutex);
    note_lent(lent_earlier_bytes = lent_bytes);
  }
  // CUPTI's own clock differs on WSL, and torch.profiler leaves one behind that counts CPU ticks.
  CUptiResult result = cupti.cuptiActivityRegisterTimestampCallback(timestamp);
  if (!result) result = cupti.cuptiActivityRegisterCallbacks(give_buffer, take_buffer);
  for (CUpti_ActivityKind kind : kKinds) {
    if (!result) result = cupti.cuptiActivityEnable(kind);
  }
  is_enabled = !result;
  return result;
}

void disable() {
  std::lock_guard lock(*flush_mutex);
  is_enabled = false;
  for (CUpti_ActivityKind kind : kKinds) cupti.cuptiActivityDisable(kind);
  std::lock_guard freeing(lent_mutex);
  for (auto [bytes, buffer] : std::exchange(idle_buffers, {})) std::free(buffer);
}

void flush(bool forced) {
  std::lock_guard lock(*flush_mutex);
  if (!is_enabled) return;
  cupti.cuptiActivityFlushAll(forced ? CUPTI_ACTIVITY_FLAG_FLUSH_FORCED : 0);
}

void end_period(bool must_be_prompt) {
  most_buffer_bytes = must_be_prompt ? kMaxPromptBufferBytes : kMaxBufferBytes;
  buffer_bytes = buffer_size_for(bytes_this_period.exchange(0));
}

size_t take_lost_count() { return lost.exchange(0); }

void limit_buffers(size_t bytes) { most_lent_bytes = bytes; }

void decode(const CUpti_Activity* record) {
  Decoded decoded;
  decoded.add(record);
  activities.add(decoded.records);
}

}  // namespace cudaviz::activity
