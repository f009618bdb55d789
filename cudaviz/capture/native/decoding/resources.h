// Streams and contexts, and the translation of CUPTI's ids for them into the driver's.
#pragma once

#include <map>
#include <unordered_map>
#include <vector>

#include "core/records.h"

namespace cudaviz {

class ResourceBook {
 public:
  // By id.
  std::map<int64_t, ResourceRecord> live_contexts;

  void add(const ResourceRecord& record);
  // Where only the GPU's record says where work ran, its call is given that place.
  void place(WorkRecord& work);
  // Fills in the two ends of a peer copy, as contexts and devices of the driver's.
  void name_ends(WorkRecord& copy) const;
  std::vector<ResourceRecord> take_changes();

 private:
  // Work can be reported after its stream is destroyed, so an id goes only when there are many.
  class Ids {
   public:
    void add(const ResourceRecord& record);
    const ResourceRecord* find(int64_t cupti_id) const;
    int64_t id_of(int64_t cupti_id) const { return find(cupti_id) ? find(cupti_id)->id : kUnknown; }

   private:
    std::unordered_map<int64_t, ResourceRecord> by_cupti_id_;
    size_t destroyed_ = 0;
  };

  Ids streams_, contexts_;
  std::unordered_map<int64_t, int16_t> devices_;
  std::vector<ResourceRecord> changes_;
};

}  // namespace cudaviz
