// What the journals held at one moment.
#pragma once

#include "core/live_memory.h"
#include "core/stacks.h"
#include "frames/table.h"

namespace cudaviz {

struct Drain {
  Batch emitted;
  std::vector<SampleRecord> samples;
  std::vector<ActivityRecord> activities;
  std::vector<CallRecord> calls;
  std::vector<FunctionRecord> functions;
  std::vector<RefusedLaunchRecord> refused_launches;
  std::vector<RangeRecord> ranges, open_ranges;
  std::vector<RefusalRecord> refusals;
  live_memory::Taken memory;
  std::vector<ResourceRecord> resources;
  std::vector<std::pair<int32_t, std::string>> thread_names;
  std::vector<std::string> names;
  std::vector<stacks::Frame> frames;
  size_t lost = 0;

  // The journals get this one's emptied vectors: new memory would fault in page by page, inside the
  // user's calls.
  void refill(bool with_live, bool with_samples);
};

// For what is rare enough to be described in Python.
void emit(const Table& rows);
void name_thread(int32_t thread, std::string name);

}  // namespace cudaviz
