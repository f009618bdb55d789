// Records the calls that queue work for the GPU, order it, or wait for it.
#pragma once

#include "cuda/heard_call.h"

namespace cudaviz::work_calls {

// Progress markers around every launch, not only the user's own kernels.
inline std::atomic<bool> single_out_all{false};

// Both pass over a call of another kind.
void enter(const HeardCall& call);
void leave(const HeardCall& call);

}  // namespace cudaviz::work_calls
