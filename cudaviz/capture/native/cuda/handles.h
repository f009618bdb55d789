// Turns stream and context handles, which CUDA reuses, into the driver's ids, which it does not.
// Each is written to the journal when first seen.
#pragma once

#include <optional>
#include <vector>

#include "core/records.h"
#include "cuda/libraries.h"

namespace cudaviz::handles {

struct Identity {
  int64_t id = kUnknown;
  int64_t context = kUnknown;
  int16_t device = kUnknown;
  // Of a stream.
  bool is_legacy = false, is_non_blocking = false;
};

// With CUPTI we hear when a handle dies, so its id can be remembered. Without, we ask every time.
void reset(bool with_cupti);

Identity context(CUcontext handle, bool just_created = false);
Identity current_context();
// `current` is the calling thread's context, which gives the default streams their meaning.
Identity stream(CUstream handle, CUcontext current, bool just_created = false);
Identity stream_in_current_context(CUstream handle);
// The same, without asking the driver while the thread stays in one context of that device.
int64_t stream_id_on(int device, CUstream handle);
void note_change_of_context();
// With the device's free and total bytes.
RefusalRecord refusal_on_current_device();
Identity known_primary_context(CUdevice device);

void destroy_stream(CUstream handle, CUcontext current);
// Makes no driver call, so it is safe while the context is being torn down.
Identity destroy_context(CUcontext handle);

void name_stream(CUstream handle, uint32_t name);
void name_context(CUcontext handle, uint32_t name);

// Graph capture forbids most calls on the capturing stream, and any wait for the whole context.
// Before the driver is asked, which this holds back for a moment if `wait_for_contexts` has begun.
void capture_begins();
void capture_ended();
bool any_capture();
bool is_capturing(CUstream handle);
// Once all are idle: 0, or the status of one that failed. Nothing if a capture forbids the wait.
// For a thread of cudaviz's own, whose mode of capture it changes.
std::optional<int> wait_for_contexts(const std::vector<CUcontext>& contexts);

}  // namespace cudaviz::handles
