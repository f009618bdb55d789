// The driver calls that the recorder listens to, and where each keeps its arguments.
#pragma once

#include <cstddef>
#include <vector>

#include "cuda/libraries.h"

namespace cudaviz {

enum class Role : uint8_t {
  none,
  launch,
  launch_with_config,
  graph_launch,
  async_copy,
  peer_copy,
  blocking_copy,
  device_sync,
  stream_sync,
  event_sync,
  stream_query,
  event_query,
  event_record,
  stream_wait_event,
  stream_create,
  stream_destroy,
  capture_begin,
  capture_end,
  context_create,
  context_destroy,
  context_push,
  context_pop,
  context_set,
  primary_retain,
  primary_release,
  primary_reset,
  peer_enable,
  peer_disable,
  allocate,
  allocate_pitched,
  allocate_host,
  free,
  free_host,
  map,
  unmap,
  graph_instantiate,
  graph_update,
  graph_destroy,
  unload_module,
  unload_library,
  export_memory,
  texture_create,
  // Only their time is recorded.
  prepare_memory,
  release_memory,
  pin,
  unpin,
  load_module,
  // It may load the code. cuBLAS makes such a call before each launch.
  find_function,
  // Only its thread is noted.
  memory_query,
};

// Of a plain copy, whose arguments are its target, its source and its size.
enum class Direction : uint8_t { other, upload, download };

// How a call is given its addresses.
enum class Given : uint8_t {
  nothing,
  kernel,
  cooperative_kernel,
  configured_kernel,
  graph,
  // As its first arguments.
  target,
  target_and_source,
  // In a struct, or in arrays.
  plane,
  volume,
  peer_volume,
  batch,
  volume_batch,
  exported,
  resource,
};

constexpr int kAbsent = -1;

struct DriverCall {
  CUpti_CallbackId id = 0;
  Role role = Role::none;
  // Offsets in the call's parameter struct.
  int stream_at = kAbsent;
  int event_at = kAbsent;
  // In the _ptsz and _ptds forms, stream 0 is the calling thread's own default stream.
  bool per_thread = false;
  Given given = Given::nothing;
  Direction direction = Direction::other;
};

const std::vector<DriverCall>& driver_calls();

}  // namespace cudaviz
