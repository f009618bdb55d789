#include "kernels/pc_sampling.h"

#include <unistd.h>

#include <array>
#include <memory>
#include <utility>
#include <vector>

#include "core/process.h"

namespace cudaviz::pc_sampling {
namespace {

// Each multiprocessor is sampled every 2^15 cycles, which is about 50 times a millisecond.
constexpr uint32_t kPeriodExponent = 15;
constexpr size_t kHardwareBufferBytes = 64 << 20;
constexpr size_t kPlacesABuffer = 4096;
constexpr int kMostBuffersATake = 256;

struct SampleBuffer {
  explicit SampleBuffer(size_t reason_count)
      : places(kPlacesABuffer), reasons(kPlacesABuffer * reason_count) {
    for (size_t index = 0; index < places.size(); ++index) {
      places[index].size = sizeof(CUpti_PCSamplingPCData);
      places[index].stallReason = &reasons[index * reason_count];
    }
    data.size = sizeof data;
    data.collectNumPcs = places.size();
    data.pPcData = places.data();
  }

  std::vector<CUpti_PCSamplingPCData> places;
  std::vector<CUpti_PCSamplingStallReason> reasons;
  CUpti_PCSamplingData data{};
};

struct SampledContext {
  int device = 0;
  std::map<uint32_t, std::string> reasons;
  // CUPTI fills the first by itself, and the second when it is asked.
  std::unique_ptr<SampleBuffer> configured, fetched;
};

struct Sampling {
  // No LeafMutex, as CUPTI is called under it.
  std::mutex mutex;
  std::map<CUcontext, SampledContext> contexts;
  std::map<Place, int64_t> samples;
  int64_t losses = 0;
  pid_t process = getpid();
};
Sampling* sampling = new Sampling;

// A forked child has none of CUPTI's threads, and may have inherited the mutex locked.
Sampling& own_state() {
  if (sampling->process != getpid()) sampling = new Sampling;
  return *sampling;
}

template <class Parameters>
CUptiResult ask(CUptiResult (*function)(Parameters*), CUcontext context) {
  Parameters parameters{sizeof(Parameters), nullptr, context};
  return function(&parameters);
}

// Each reason comes twice, the second time for the samples in which no other warp ran either.
CUptiResult list_reasons(CUcontext context, SampledContext& sampled) {
  size_t count = 0;
  CUpti_PCSamplingGetNumStallReasonsParams counting{sizeof counting, nullptr, context, &count};
  if (CUptiResult result = cupti.cuptiPCSamplingGetNumStallReasons(&counting)) return result;
  std::vector<uint32_t> indices(count);
  std::vector<std::array<char, CUPTI_STALL_REASON_STRING_SIZE>> texts(count);
  std::vector<char*> names;
  for (auto& text : texts) names.push_back(text.data());
  CUpti_PCSamplingGetStallReasonsParams listing{sizeof listing, nullptr,        context,
                                                count,          indices.data(), names.data()};
  if (CUptiResult result = cupti.cuptiPCSamplingGetStallReasons(&listing)) return result;
  constexpr std::string_view kPrefix = "smsp__pcsamp_warps_issue_stalled_";
  for (size_t index = 0; index < count; ++index) {
    std::string_view name = names[index];
    if (name.rfind(kPrefix, 0) == 0 && name.find("_not_issued") == name.npos) {
      sampled.reasons[indices[index]] = name.substr(kPrefix.size());
    }
  }
  return sampled.reasons.empty() ? CUPTI_ERROR_NOT_SUPPORTED : CUPTI_SUCCESS;
}

CUptiResult configure(CUcontext context, SampledContext& sampled) {
  if (CUptiResult result = list_reasons(context, sampled)) return result;
  std::vector<uint32_t> indices;
  for (const auto& reason : sampled.reasons) indices.push_back(reason.first);
  sampled.configured = std::make_unique<SampleBuffer>(indices.size());
  sampled.fetched = std::make_unique<SampleBuffer>(indices.size());

  std::vector<CUpti_PCSamplingConfigurationInfo> settings;
#define SET(name)                                                                           \
  settings.emplace_back().attributeType = CUPTI_PC_SAMPLING_CONFIGURATION_ATTR_TYPE_##name; \
  settings.back().attributeData
  SET(STALL_REASON).stallReasonData = {indices.size(), indices.data()};
  SET(SAMPLING_DATA_BUFFER).samplingDataBufferData = {&sampled.configured->data};
  SET(SAMPLING_PERIOD).samplingPeriodData = {kPeriodExponent};
  SET(HARDWARE_BUFFER_SIZE).hardwareBufferSizeData = {kHardwareBufferBytes};
  SET(COLLECTION_MODE).collectionModeData = {CUPTI_PC_SAMPLING_COLLECTION_MODE_CONTINUOUS};
  SET(ENABLE_START_STOP_CONTROL).enableStartStopControlData = {1};
#undef SET
  CUpti_PCSamplingConfigurationInfoParams parameters{sizeof parameters, nullptr, context,
                                                     settings.size(), settings.data()};
  if (CUptiResult result = cupti.cuptiPCSamplingSetConfigurationAttribute(&parameters)) {
    return result;
  }
  return ask(cupti.cuptiPCSamplingStart, context);
}

void add_up(const SampledContext& sampled, CUpti_PCSamplingData& data) {
  sampling->losses += data.hardwareBufferFull;
  for (const auto* pc = data.pPcData; pc < data.pPcData + data.totalNumPcs; ++pc) {
    for (const auto* stall = pc->stallReason; stall < pc->stallReason + pc->stallReasonCount;
         ++stall) {
      auto reason = sampled.reasons.find(stall->pcSamplingStallReasonIndex);
      if (reason == sampled.reasons.end() || !stall->samples || !pc->functionName) continue;
      sampling->samples[{uint64_t{pc->cubinCrc}, +pc->functionName, uint64_t{pc->pcOffset},
                         reason->second}] += stall->samples;
    }
  }
  data.totalNumPcs = 0;
}

void fetch(CUcontext context, const SampledContext& sampled) {
  CUpti_PCSamplingData& data = sampled.fetched->data;
  CUpti_PCSamplingGetDataParams parameters{sizeof parameters, nullptr, context, &data};
  for (int round = 0; round < kMostBuffersATake; ++round) {
    CUptiResult result = cupti.cuptiPCSamplingGetData(&parameters);
    sampling->losses += result == CUPTI_ERROR_OUT_OF_MEMORY;
    if (result) return;
    add_up(sampled, data);
    if (!data.remainingNumPcs && !sampled.configured->data.totalNumPcs) return;
  }
}

void end_sampling(CUcontext context, const SampledContext& sampled) {
  ScopedIncrement quiet(this_thread().quiet);
  ask(cupti.cuptiPCSamplingStop, context);
  fetch(context, sampled);
  ask(cupti.cuptiPCSamplingDisable, context);
  add_up(sampled, sampled.configured->data);
}

}  // namespace

std::optional<int> start(CUcontext context, int device) {
  ScopedIncrement quiet(this_thread().quiet);
  Sampling& state = own_state();
  std::lock_guard lock(state.mutex);
  for (const auto& entry : state.contexts) {
    if (entry.second.device == device) return std::nullopt;
  }
  SampledContext sampled;
  sampled.device = device;
  if (CUptiResult result = ask(cupti.cuptiPCSamplingEnable, context)) return result;
  if (CUptiResult result = configure(context, sampled)) {
    ask(cupti.cuptiPCSamplingDisable, context);
    return result;
  }
  state.contexts[context] = std::move(sampled);
  return CUPTI_SUCCESS;
}

void stop(CUcontext context) {
  Sampling& state = own_state();
  std::lock_guard lock(state.mutex);
  if (auto entry = state.contexts.extract(context)) end_sampling(context, entry.mapped());
}

void stop_all() {
  Sampling& state = own_state();
  std::lock_guard lock(state.mutex);
  for (const auto& [context, sampled] : std::exchange(state.contexts, {}))
    end_sampling(context, sampled);
}

std::map<Place, int64_t> take(bool is_idle) {
  ScopedIncrement quiet(this_thread().quiet);
  std::lock_guard lock(own_state().mutex);
  for (const auto& [context, sampled] : sampling->contexts) {
    if (is_idle) ask(cupti.cuptiPCSamplingStop, context);
    fetch(context, sampled);
    if (is_idle) ask(cupti.cuptiPCSamplingStart, context);
  }
  return std::exchange(sampling->samples, {});
}

int64_t take_losses() {
  std::lock_guard lock(own_state().mutex);
  return std::exchange(sampling->losses, 0);
}

uint64_t checksum(std::string_view cubin) {
  CUpti_GetCubinCrcParams parameters{sizeof parameters, cubin.size(), cubin.data(), 0};
  cupti.cuptiGetCubinCrc(&parameters);
  return parameters.cubinCrc;
}

}  // namespace cudaviz::pc_sampling
