#include "decoding/rows.h"

#include <algorithm>
#include <functional>
#include <tuple>

#include "core/live_memory.h"
#include "cuda/libraries.h"

namespace cudaviz {
namespace {

// In the order of CallKind.
constexpr const char* kCallKinds[] = {"launch",
                                      "graph_launch",
                                      "copy",
                                      "own_work",
                                      "event_record",
                                      "device",
                                      "stream",
                                      "event",
                                      "stream_wait_event",
                                      "create",
                                      "destroy",
                                      "primary_retain",
                                      "primary_release",
                                      "primary_reset",
                                      "push",
                                      "pop",
                                      "set_current",
                                      "peer_enable",
                                      "peer_disable",
                                      "allocate",
                                      "free",
                                      "allocate_pinned",
                                      "free_pinned",
                                      "create_context",
                                      "load_module"};
static_assert(std::size(kCallKinds) == static_cast<size_t>(CallKind::load_module) + 1);
// In the order of ResourceKind.
constexpr const char* kStreamKinds[] = {"legacy", "per_thread", "created", "", "", "graph", ""};

// By CUpti_ActivityMemcpyKind. A CUDA array is device memory.
std::string copy_kind_name(int64_t kind) {
  if (kind == 1 || kind == 3) return "host_to_device";
  if (kind == 2 || kind == 4) return "device_to_host";
  if (kind >= 5 && kind <= 8) return "device_to_device";
  if (kind == 9) return "host_to_host";
  return kind == kPeerCopy ? "peer" : kind == kMemset ? "memset" : "unknown";
}

std::string refusal_name(int64_t status) {
  if (status == CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES) return "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES";
  return status == CUDA_ERROR_INVALID_VALUE ? "CUDA_ERROR_INVALID_VALUE"
                                            : "CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE";
}

// An empty text is null.
using TextOf = std::function<std::string(int64_t)>;

// Replaces each value by the code of its text.
void label(Column& column, const TextOf& text_of) {
  std::unordered_map<int64_t, int64_t> codes;
  auto last = codes.end();
  for (int64_t& value : column.values) {
    if (value == kNull) continue;
    if (last == codes.end() || last->first != value) last = codes.find(value);
    if (last == codes.end()) {
      std::string text = text_of(value);
      last = codes.emplace(value, text.empty() ? kNull : column.code_of(text)).first;
    }
    value = last->second;
  }
}

TextOf among(const std::vector<std::string>& texts) {
  return [&texts](int64_t at) { return texts.at(at); };
}

TextOf schemas_labels(const Table& table, std::string_view column) {
  return among(table.spec->columns[table.spec->index(column)].labels);
}

template <class Record, class Get>
Column& fill(Column& column, const std::vector<Record>& records, int64_t blank, Get get) {
  column.values.resize(records.size());
  std::transform(records.begin(), records.end(), column.values.begin(), [&](const Record& record) {
    auto value = static_cast<int64_t>(get(record));
    return value == blank ? kNull : value;
  });
  return column;
}

template <class Record, class Test>
std::vector<Record> those(const std::vector<Record>& records, Test test) {
  std::vector<Record> chosen;
  std::copy_if(records.begin(), records.end(), std::back_inserter(chosen), test);
  return chosen;
}

}  // namespace

// These fill a column of `table` from each `r` of `records`. `blank` stands for null.
#define FILL_UNLESS(blank, column, value) \
  fill(table[column], records, blank, [&]([[maybe_unused]] const auto& r) { return value; })
#define FILL(column, value) FILL_UNLESS(kUnknown, column, value)
#define COPY(field) FILL(#field, r.field)
#define ORIGIN(event)           \
  FILL("process", process_);    \
  FILL("thread", event.thread); \
  FILL_UNLESS(0, "stack_id", event.stack)

Table RowMaker::memory(std::string_view frame, const std::vector<MemoryRecord>& records) const {
  Table table(frame, records.size());
  COPY(time_ns), COPY(addr), COPY(bytes), COPY(requested_bytes), COPY(stream), COPY(device);
  COPY(inferred), COPY(block), FILL("workspace", r.contents.is_workspace);
  ORIGIN(r);
  label(COPY(pool), live_memory::pool_name);
  // An array's type is named as "(512, 64) float32".
  label(FILL_UNLESS(0, "shape", r.contents.array_type),
        [&](int64_t id) { return names.at(id).substr(0, names[id].rfind(' ')); });
  label(FILL_UNLESS(0, "dtype", r.contents.array_type),
        [&](int64_t id) { return names.at(id).substr(names[id].rfind(' ') + 1); });
  return table;
}

Table RowMaker::allocator(const std::vector<MemoryRecord>& records) const {
  Table table = memory("allocator", records);
  COPY(instruction);
  label(COPY(action), schemas_labels(table, "action"));
  return table;
}

Table RowMaker::baseline(std::vector<MemoryRecord> records) const {
  std::stable_sort(records.begin(), records.end(), [](const auto& one, const auto& other) {
    return std::tie(one.time_ns, one.addr) < std::tie(other.time_ns, other.addr);
  });
  Table table = memory("baseline", records);
  label(FILL("level", r.action != Action::alloc), schemas_labels(table, "level"));
  return table;
}

Table RowMaker::operands(const std::vector<OperandRecord>& records) const {
  Table table("operands", records.size());
  COPY(time_ns), COPY(generation), COPY(argument), COPY(block), COPY(addr), COPY(bytes);
  COPY(offset), COPY(elements), COPY(device), FILL_UNLESS(0, "correlation", r.correlation);
  ORIGIN(r);
  label(COPY(kind), schemas_labels(table, "kind"));
  return table;
}

Table RowMaker::work(std::string_view frame, const std::vector<WorkRecord>& records) const {
  Table table(frame, records.size());
  FILL("launch_ns", r.call.start_ns), FILL("return_ns", r.call.end_ns);
  FILL_UNLESS(0, "start_ns", r.activity.start_ns), FILL_UNLESS(0, "end_ns", r.activity.end_ns);
  FILL_UNLESS(0, "graph", r.activity.graph), FILL_UNLESS(0, "correlation", r.activity.correlation);
  FILL("stream", r.call.stream), FILL("context", r.call.context), FILL("device", r.call.device);
  ORIGIN(r.call);
  return table;
}

Table RowMaker::launches(const std::vector<WorkRecord>& records) const {
  Table table = work("launches", records);
#define RAN(field) FILL(#field, r.activity.field)
  RAN(grid_x), RAN(grid_y), RAN(grid_z), RAN(block_x), RAN(block_y), RAN(block_z);
  RAN(shared_bytes), RAN(registers), COPY(generation), FILL("function", r.call.function);
#undef RAN
  label(FILL("kernel", r.activity.name), among(names));
  return table;
}

Table RowMaker::copies(const std::vector<WorkRecord>& records) const {
  Table table = work("copies", records);
  FILL("bytes", r.activity.bytes), FILL("pageable", r.activity.pageable);
  FILL("returning", r.call.returning), FILL("repeated", r.call.repeated);
  label(FILL("kind", r.activity.copy_kind), copy_kind_name);
#define OF_PEER(part, field) \
  FILL(#field, r.activity.copy_kind == kPeerCopy ? static_cast<int32_t>(r.part.field) : kUnknown)
  OF_PEER(call, source_context), OF_PEER(activity, source_device);
  OF_PEER(call, target_context), OF_PEER(activity, target_device);
#undef OF_PEER
  return table;
}

Table RowMaker::functions(const std::vector<FunctionRecord>& records) const {
  Table table("functions", records.size());
  COPY(id), COPY(local_bytes), COPY(carveout), FILL("process", process_);
  label(FILL("kernel", r.name), among(names));
  return table;
}

Table RowMaker::refused_launches(const std::vector<RefusedLaunchRecord>& records) const {
  Table table("refused_launches", records.size());
  COPY(time_ns), COPY(grid_x), COPY(grid_y), COPY(grid_z), COPY(block_x), COPY(block_y);
  COPY(block_z), COPY(dynamic_shared_bytes), COPY(static_shared_bytes), COPY(registers);
  COPY(max_threads), COPY(max_dynamic_shared_bytes), COPY(cooperative), COPY(device);
  ORIGIN(r);
  label(FILL("error", r.status), refusal_name);
  label(FILL("kernel", r.name), among(names));
  return table;
}

Table RowMaker::ranges(const std::vector<RangeRecord>& records) const {
  Table table("ranges", records.size());
  COPY(start_ns), COPY(end_ns);
  ORIGIN(r);
  label(COPY(name), among(names));
  label(FILL("kind", 0), [](int64_t) { return "nvtx"; });
  return table;
}

Table RowMaker::samples(const std::vector<SampleRecord>& records) const {
  Table table("samples", records.size());
  COPY(start_ns), COPY(end_ns), COPY(cpu_ns);
  ORIGIN(r);
  return table;
}

void RowMaker::add_host_calls(const std::vector<CallRecord>& calls, Batch& batch) const {
  static constexpr std::tuple<const char*, CallKind, CallKind> kFrames[] = {
      {"graph_launches", CallKind::graph_launch, CallKind::graph_launch},
      {"event_records", CallKind::event_record, CallKind::event_record},
      {"syncs", CallKind::device, CallKind::stream_wait_event},
      {"context_events", CallKind::create, CallKind::peer_disable},
      {"driver_calls", CallKind::allocate, CallKind::load_module},
  };
  for (const auto& [frame, first, last] : kFrames) {
    auto records = those(calls, [first = first, last = last](const CallRecord& call) {
      return first <= call.kind && call.kind <= last;
    });
    if (records.empty()) continue;
    Table table(frame, records.size());
    // Each frame has some of these columns.
#define IF_ANY(column, value) \
  if (table.spec->find(column) >= 0) FILL(column, value)
    IF_ANY("launch_ns", r.start_ns);
    IF_ANY("return_ns", r.end_ns);
    IF_ANY("start_ns", r.start_ns);
    IF_ANY("end_ns", r.end_ns);
    IF_ANY("time_ns", r.end_ns);
    IF_ANY("correlation", r.correlation);
    IF_ANY("stream", r.stream);
    IF_ANY("context", r.context);
    IF_ANY("event", r.operand);
    IF_ANY("peer", r.operand);
#undef IF_ANY
    if (table.spec->find("kind") >= 0) label(COPY(kind), [](int64_t at) { return kCallKinds[at]; });
    COPY(device);
    ORIGIN(r);
    batch.add(std::move(table));
  }
}

void RowMaker::add_resources(const std::vector<ResourceRecord>& all, Batch& batch) const {
  for (bool of_contexts : {false, true}) {
    auto records = those(all, [&](const auto& r) { return is_context(r.kind) == of_contexts; });
    Table table(of_contexts ? "contexts" : "streams", records.size());
    COPY(id), COPY(handle), COPY(device), COPY(creation_flags), COPY(created_ns);
    COPY(destroyed_ns), FILL("process", process_);
    label(COPY(name), among(names));
    if (of_contexts) {
      FILL("primary", r.kind == ResourceKind::primary_context);
    } else {
      COPY(context), FILL_UNLESS(kNull, "priority", r.handle == kUnknown ? kNull : r.priority);
      label(COPY(kind), [](int64_t at) { return kStreamKinds[at]; });
    }
    batch.add(std::move(table));
  }
}

#undef FILL_UNLESS
#undef FILL
#undef COPY
#undef ORIGIN

}  // namespace cudaviz
