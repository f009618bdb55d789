// CUPTI's callbacks: each driver call is timed here, and recorded by work_calls or resource_calls.
#pragma once

#include <array>
#include <atomic>

#include "cuda/libraries.h"

namespace cudaviz::callbacks {

CUptiResult subscribe();
void unsubscribe();
bool subscribed();
// CUPTI ends all its work after some errors, and says nothing. This needs a current context.
bool still_come();
// Whether another live thread has called the driver, if only to ask it something.
bool has_other_calling_thread();

// After these a context is of no more use. The driver and the runtime agree on their numbers.
constexpr std::array<int, 13> kFatalStatuses = {CUDA_ERROR_ILLEGAL_ADDRESS,
                                                CUDA_ERROR_LAUNCH_TIMEOUT,
                                                CUDA_ERROR_ASSERT,
                                                CUDA_ERROR_HARDWARE_STACK_ERROR,
                                                CUDA_ERROR_ILLEGAL_INSTRUCTION,
                                                CUDA_ERROR_MISALIGNED_ADDRESS,
                                                CUDA_ERROR_INVALID_ADDRESS_SPACE,
                                                CUDA_ERROR_INVALID_PC,
                                                CUDA_ERROR_LAUNCH_FAILED,
                                                CUDA_ERROR_CONTAINED,
                                                CUDA_ERROR_TENSOR_MEMORY_LEAK,
                                                CUDA_ERROR_MPS_CLIENT_TERMINATED,
                                                CUDA_ERROR_EXTERNAL_DEVICE};
// The first error that ruined a context, or 0.
extern std::atomic<int> fatal_status;

}  // namespace cudaviz::callbacks
