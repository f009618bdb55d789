#include "decoding/pairing.h"

#include <algorithm>
#include <utility>

#include "core/process.h"

namespace cudaviz {
namespace {

// A call is journalled when it returns, which can be after its work is reported.
constexpr int64_t kPatienceForACallNs = 500'000'000;
constexpr size_t kMostAwaitingACall = 16'384;
// Far more than CUDA's queues hold. Past this, the GPU's records are not coming.
constexpr size_t kMaxPending = 100'000;
// A graph launch or a batched copy is answered by many records, over time.
constexpr size_t kAnsweredCallsKept = 4096;
// GPU times are interpolated onto the host's clock, and may be a little off.
constexpr int64_t kClockSlackNs = 1'000'000'000;

void keep(const WorkRecord& work, PairedWork& done) {
  (work.activity.kind == ActivityKind::kernel ? done.kernels : done.copies).push_back(work);
}

WorkRecord unanswered(const CallRecord& launch) {
  ActivityRecord blank{};
  blank.name = launch.name;
  blank.correlation = launch.correlation;
  blank.grid_id = blank.grid_x = blank.grid_y = blank.grid_z = kUnknown;
  blank.block_x = blank.block_y = blank.block_z = blank.shared_bytes = blank.registers = kUnknown;
  return {launch, blank, launch.generation, false};
}

// `call` is blank for work from a call that the recorder does not listen to.
WorkRecord answered(const CallRecord& call, const ActivityRecord& activity, bool is_final) {
  WorkRecord work{call, activity, call.generation,
                  call.kind == CallKind::graph_launch || call.stream == kUnknown};
  if (call.source_context != call.target_context) work.activity.copy_kind = kPeerCopy;
  bool has_own_launch = call.kind == CallKind::launch && call.generation != kUnknown;
  if (activity.kind == ActivityKind::kernel && !has_own_launch) {
    work.generation = is_final ? take_generations(1) : kUnknown;
  }
  return work;
}

}  // namespace

PairedWork Pairing::add(const std::vector<CallRecord>& calls,
                        const std::vector<ActivityRecord>& activities, int64_t now_ns) {
  for (const CallRecord& call : calls) {
    if (call.kind <= CallKind::own_work) pending_[call.correlation] = call;
    if (call.kind != CallKind::graph_launch) continue;
    graph_launches_.push_back(call);
    if (graph_launches_.size() > kAnsweredCallsKept) graph_launches_.pop_front();
  }

  PairedWork done;
  done.kernels.reserve(activities.size());
  size_t later = early_.size();
  for (Early& early : std::exchange(early_, {})) {
    bool may_wait = --later < kMostAwaitingACall && now_ns - early.since_ns < kPatienceForACallNs;
    if (answer(early.activity, done)) continue;
    if (may_wait) {
      early_.push_back(early);
    } else {
      keep(answered({}, early.activity, true), done);
    }
  }
  for (ActivityRecord activity : activities) {
    // CUPTI gives 0 for a time that it lost, and another profiler may swap in its own clock.
    if (activity.start_ns < start_ns_ - kClockSlackNs || activity.end_ns < activity.start_ns ||
        activity.end_ns > now_ns + kClockSlackNs) {
      activity.start_ns = activity.end_ns = 0;
    }
    if (!answer(activity, done)) early_.push_back({activity, now_ns});
  }
  if (pending_.size() > kMaxPending) give_up_on_oldest(done);
  return done;
}

PairedWork Pairing::outstanding() const {
  PairedWork waiting;
  for (const auto& [correlation, call] : pending_) {
    if (call.kind == CallKind::launch) keep(unanswered(call), waiting);
  }
  std::sort(waiting.kernels.begin(), waiting.kernels.end(),
            [](const auto& one, const auto& other) { return one.generation < other.generation; });
  for (const Early& early : early_) keep(answered({}, early.activity, false), waiting);
  return waiting;
}

bool Pairing::answer(ActivityRecord activity, PairedWork& done) {
  // The GPU launches a conditional node's body itself, so CUPTI ties it to no call.
  if (!activity.correlation && activity.graph) {
    const CallRecord* launch = graph_launch_before(activity.start_ns);
    if (launch) activity.correlation = launch->correlation;
  }
  CallRecord call;
  if (auto found = pending_.find(activity.correlation); found != pending_.end()) {
    call = found->second;
    pending_.erase(found);
    if (call.kind != CallKind::launch) {
      answered_[call.correlation] = call;
      answered_order_.push_back(call.correlation);
    }
    if (answered_order_.size() > kAnsweredCallsKept) {
      answered_.erase(answered_order_.front());
      answered_order_.pop_front();
    }
  } else if (auto again = answered_.find(activity.correlation); again != answered_.end()) {
    call = again->second;
  } else {
    return false;
  }
  if (call.kind != CallKind::own_work) keep(answered(call, activity, true), done);
  return true;
}

const CallRecord* Pairing::graph_launch_before(int64_t time_ns) const {
  auto found = std::find_if(graph_launches_.rbegin(), graph_launches_.rend(),
                            [&](const CallRecord& launch) { return launch.start_ns <= time_ns; });
  return found == graph_launches_.rend() ? nullptr : &*found;
}

void Pairing::give_up_on_oldest(PairedWork& done) {
  std::vector<std::pair<int64_t, uint32_t>> ages;
  for (const auto& [correlation, call] : pending_) ages.emplace_back(call.start_ns, correlation);
  std::sort(ages.begin(), ages.end());
  ages.resize(ages.size() - kMaxPending / 2);
  for (auto [start_ns, correlation] : ages) {
    CallRecord call = pending_.extract(correlation).mapped();
    if (call.kind == CallKind::launch) keep(unanswered(call), done);
  }
}

}  // namespace cudaviz
