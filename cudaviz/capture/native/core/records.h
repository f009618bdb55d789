// What the recorder writes down. decoding/ makes rows of it.
#pragma once

#include <cstdint>

namespace cudaviz {

// Integer fields hold this where the value is unknown. Ids of stacks and names use 0.
constexpr int kUnknown = -1;

// From live_memory::pool_id.
using Pool = uint8_t;
enum class Level : uint8_t { block, segment };

// In the order of schema.ACTIONS.
enum class Action : uint8_t {
  alloc,
  free_requested,
  free_completed,
  segment_alloc,
  segment_free,
  segment_map,
  segment_unmap,
  snapshot,
  oom,
};

// What a block was asked for.
struct Contents {
  uint32_t array_type = 0;  // From array_types::intern.
  int16_t is_workspace = kUnknown;
};

struct MemoryRecord {
  int64_t time_ns = kUnknown;
  int64_t addr = kUnknown;
  int64_t bytes = 0;
  int64_t requested_bytes = kUnknown;
  int64_t stream = kUnknown;
  int64_t block = kUnknown;  // Counts up, where addresses are reused.
  Contents contents;
  uint32_t stack = 0;
  int32_t instruction = kUnknown;
  int32_t thread = kUnknown;
  int16_t device = kUnknown;
  Action action = Action::alloc;
  Pool pool{};
  bool inferred = false;
};

// What was known when an allocator that runs without the GIL refused a request.
struct RefusalRecord {
  int64_t time_ns = kUnknown;
  int64_t bytes = 0;
  int64_t stream = kUnknown;
  int64_t used_bytes = kUnknown;
  int64_t reserved_bytes = kUnknown;
  int64_t device_free_bytes = kUnknown;
  int64_t device_total_bytes = kUnknown;
  uint32_t stack = 0;
  int32_t thread = kUnknown;
  int16_t device = kUnknown;
  Pool pool{};
};

// Work whose blocks are all smaller has no operands recorded.
constexpr int64_t kSmallestOperandBytes = 64 << 10;

// In the order of schema.OPERAND_KINDS.
enum class OperandKind : uint8_t { launch, copy, graph, capture, table, address, ipc, texture };

// A block that a call was given.
struct OperandRecord {
  int64_t time_ns = kUnknown;
  int64_t generation = kUnknown;
  int64_t block = kUnknown;
  int64_t addr = kUnknown;
  int64_t bytes = 0;
  int64_t offset = 0;
  int64_t elements = kUnknown;  // The distinct ones of a CuPy view that a kernel was given whole.
  uint32_t correlation = 0;
  uint32_t stack = 0;
  int32_t thread = kUnknown;
  int16_t device = kUnknown;
  int16_t argument = kUnknown;
  OperandKind kind = OperandKind::launch;
};

enum class CallKind : uint8_t {
  launch,
  graph_launch,
  copy,
  own_work,
  event_record,
  // Waits.
  device,
  stream,
  event,
  stream_wait_event,
  // Context events.
  create,
  destroy,
  primary_retain,
  primary_release,
  primary_reset,
  push,
  pop,
  set_current,
  peer_enable,
  peer_disable,
  // Calls in which the driver works for the host alone.
  allocate,
  free,
  allocate_pinned,
  free_pinned,
  create_context,
  load_module,
};

// One driver call, as the host saw it.
struct CallRecord {
  int64_t start_ns = kUnknown;
  int64_t end_ns = kUnknown;
  int64_t generation = kUnknown;
  int64_t stream = kUnknown;
  int64_t context = kUnknown;
  int64_t operand = kUnknown;         // An event's handle, or a peer context.
  int32_t source_context = kUnknown;  // Of a peer copy.
  int32_t target_context = kUnknown;
  uint32_t correlation = 0;
  uint32_t stack = 0;
  uint32_t name = 0;
  int32_t function = kUnknown;
  int32_t thread = kUnknown;
  int16_t device = kUnknown;
  int16_t returning = kUnknown;  // Of an upload: whether it sends back what a download brought.
  int16_t repeated = kUnknown;   // Of an upload: whether a recent one sent the same.
  CallKind kind = CallKind::launch;
  bool failed = false;
  bool marker_before = false;
  bool marker_after = false;
};

// A kernel as it was at its first launch.
struct FunctionRecord {
  int64_t users_module = 0;  // Its handle, for a kernel that the user wrote.
  int32_t id = 0;
  uint32_t name = 0;
  int32_t local_bytes = kUnknown;
  int32_t carveout = kUnknown;
};

// What a launch asked for, and what its kernel allows.
struct RefusedLaunchRecord {
  int64_t time_ns, grid_x, grid_y, grid_z, block_x, block_y, block_z, dynamic_shared_bytes;
  int32_t static_shared_bytes, registers, max_threads, max_dynamic_shared_bytes, status, thread;
  uint32_t stack, name;
  int16_t device;
  bool cooperative;
};

enum class ActivityKind : uint8_t { kernel, copy };

// A copy's kind is a CUpti_ActivityMemcpyKind, of which this is one, or else kMemset.
constexpr uint8_t kPeerCopy = 10;
constexpr uint8_t kMemset = 255;

// One piece of work, as the GPU ran it. Streams and contexts have CUPTI's ids.
struct ActivityRecord {
  int64_t start_ns, end_ns, bytes, grid_id;
  uint32_t correlation, stream, context, device, graph, name;
  int32_t grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, registers;
  uint32_t source_device, source_context, target_device, target_context;
  ActivityKind kind;
  uint8_t copy_kind;
  bool pageable;
};

// Either half is blank where it never came.
struct WorkRecord {
  CallRecord call;
  ActivityRecord activity;
  int64_t generation;  // A graph's nodes have their own, beside their call's.
  bool is_unplaced;    // Only the activity says on which stream it ran, until it is placed.
};

enum class ResourceKind : uint8_t {
  legacy,
  per_thread,
  created,
  context,
  primary_context,
  // Streams that only the GPU's records tell of.
  graph,
  unheard_stream,
};

inline bool is_context(ResourceKind kind) {
  return kind == ResourceKind::context || kind == ResourceKind::primary_context;
}

// The whole state of a stream or context, written again whenever it changes.
struct ResourceRecord {
  int64_t id = kUnknown;
  int64_t cupti_id = kUnknown;
  int64_t handle = kUnknown;
  int64_t context = kUnknown;
  int64_t created_ns = kUnknown;
  int64_t destroyed_ns = kUnknown;
  int32_t creation_flags = kUnknown;
  int32_t priority = 0;
  uint32_t name = 0;
  int16_t device = kUnknown;
  ResourceKind kind = ResourceKind::created;
};

// A time in which a thread was seen with one Python stack.
struct SampleRecord {
  int64_t start_ns, end_ns, cpu_ns;
  uint32_t stack;
  int32_t thread;
};

struct RangeRecord {
  int64_t start_ns, end_ns;
  uint32_t stack, name;
  int32_t thread;
};

}  // namespace cudaviz
