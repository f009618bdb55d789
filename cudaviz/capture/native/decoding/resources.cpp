#include "decoding/resources.h"

#include <utility>

namespace cudaviz {
namespace {

// The driver runs a graph's branches on streams of its own, which have no handle to ask about.
constexpr int64_t kGraphStreamIds = 1'000'000'000;
constexpr size_t kMostDestroyedIds = 1 << 14;

}  // namespace

void ResourceBook::Ids::add(const ResourceRecord& record) {
  by_cupti_id_[record.cupti_id] = record;
  if (record.destroyed_ns == kUnknown || ++destroyed_ < kMostDestroyedIds) return;
  // Ids count up, so these are the older half.
  int64_t kept_from = record.id - kMostDestroyedIds / 2;
  for (auto entry = by_cupti_id_.begin(); entry != by_cupti_id_.end();) {
    bool is_old = entry->second.destroyed_ns != kUnknown && entry->second.id < kept_from;
    entry = is_old ? by_cupti_id_.erase(entry) : std::next(entry);
  }
  destroyed_ /= 2;
}

const ResourceRecord* ResourceBook::Ids::find(int64_t cupti_id) const {
  auto found = by_cupti_id_.find(cupti_id);
  return found == by_cupti_id_.end() ? nullptr : &found->second;
}

void ResourceBook::add(const ResourceRecord& record) {
  changes_.push_back(record);
  if (!is_context(record.kind)) return streams_.add(record);
  contexts_.add(record);
  devices_[record.id] = record.device;
  live_contexts[record.id] = record;
  if (record.destroyed_ns != kUnknown) live_contexts.erase(record.id);
}

void ResourceBook::place(WorkRecord& work) {
  if (!std::exchange(work.is_unplaced, false)) return;
  const ActivityRecord& ran = work.activity;
  work.call.context = contexts_.id_of(ran.context);
  work.call.device = static_cast<int16_t>(ran.device);
  if (!streams_.find(ran.stream)) {
    ResourceRecord stream;
    stream.id = kGraphStreamIds + ran.stream;
    stream.cupti_id = ran.stream;
    stream.kind = ran.graph ? ResourceKind::graph : ResourceKind::unheard_stream;
    stream.context = work.call.context;
    stream.device = work.call.device;
    add(stream);
  }
  work.call.stream = streams_.id_of(ran.stream);
}

void ResourceBook::name_ends(WorkRecord& copy) const {
  if (copy.activity.copy_kind != kPeerCopy) return;
  CallRecord& call = copy.call;
  ActivityRecord& ran = copy.activity;
  if (call.source_context == kUnknown) {
    call.source_context = static_cast<int32_t>(contexts_.id_of(ran.source_context));
    call.target_context = static_cast<int32_t>(contexts_.id_of(ran.target_context));
    return;
  }
  auto device_of = [&](int64_t context) {
    auto found = devices_.find(context);
    return static_cast<uint32_t>(found == devices_.end() ? kUnknown : found->second);
  };
  ran.source_device = device_of(call.source_context);
  ran.target_device = device_of(call.target_context);
}

std::vector<ResourceRecord> ResourceBook::take_changes() { return std::exchange(changes_, {}); }

}  // namespace cudaviz
