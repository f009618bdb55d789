// Records the calls about contexts, streams, memory and code.
#pragma once

#include <optional>

#include "cuda/heard_call.h"

namespace cudaviz::resource_calls {

// What the driver does for the host in such a call, if that is all it does.
std::optional<CallKind> driver_work(Role role);

// Both take a call of any kind.
void enter(const HeardCall& call);
void leave(const HeardCall& call);

// The driver holds its locks meanwhile, so this does not call it.
void note_destroyed_context(CUcontext handle);

}  // namespace cudaviz::resource_calls
