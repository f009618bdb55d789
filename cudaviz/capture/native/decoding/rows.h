// Records as rows of the schema's frames.
#pragma once

#include "core/records.h"
#include "frames/table.h"

namespace cudaviz {

class RowMaker {
 public:
  // By id. The first stands for none.
  std::vector<std::string> names{""};

  explicit RowMaker(int32_t process) : process_(process) {}

  Table allocator(const std::vector<MemoryRecord>& records) const;
  Table baseline(std::vector<MemoryRecord> live) const;
  Table operands(const std::vector<OperandRecord>& records) const;
  Table launches(const std::vector<WorkRecord>& work) const;
  Table copies(const std::vector<WorkRecord>& work) const;
  Table functions(const std::vector<FunctionRecord>& records) const;
  Table refused_launches(const std::vector<RefusedLaunchRecord>& records) const;
  Table ranges(const std::vector<RangeRecord>& records) const;
  Table samples(const std::vector<SampleRecord>& records) const;
  // The calls that need no answer from the GPU, each in its frame.
  void add_host_calls(const std::vector<CallRecord>& calls, Batch& batch) const;
  void add_resources(const std::vector<ResourceRecord>& records, Batch& batch) const;

 private:
  Table memory(std::string_view frame, const std::vector<MemoryRecord>& records) const;
  Table work(std::string_view frame, const std::vector<WorkRecord>& work) const;

  int32_t process_;
};

}  // namespace cudaviz
