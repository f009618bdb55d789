// The driver and CUPTI, found at run time so that one build serves CUDA 12, CUDA 13 and no GPU.
#pragma once

#include <cupti.h>
#include <cupti_pcsampling.h>

#include <string>

namespace cudaviz {

#define CUDAVIZ_DRIVER_FUNCTIONS(X) \
  X(cuCtxGetCurrent)                \
  X(cuCtxGetDevice)                 \
  X(cuCtxGetFlags)                  \
  X(cuCtxGetId)                     \
  X(cuCtxPopCurrent_v2)             \
  X(cuCtxPushCurrent_v2)            \
  X(cuCtxSynchronize)               \
  X(cuDeviceGetCount)               \
  X(cuDevicePrimaryCtxGetState)     \
  X(cuDevicePrimaryCtxRelease_v2)   \
  X(cuDevicePrimaryCtxRetain)       \
  X(cuEventRecord)                  \
  X(cuFuncGetAttribute)             \
  X(cuFuncGetModule)                \
  X(cuGraphChildGraphNodeGetGraph)  \
  X(cuGraphGetNodes)                \
  X(cuGraphKernelNodeGetParams_v2)  \
  X(cuGraphMemcpyNodeGetParams)     \
  X(cuGraphMemsetNodeGetParams)     \
  X(cuGraphNodeGetType)             \
  X(cuKernelGetAttribute)           \
  X(cuLaunchKernel)                 \
  X(cuMemGetInfo_v2)                \
  X(cuMemHostGetDevicePointer_v2)   \
  X(cuMemHostRegister_v2)           \
  X(cuStreamGetCtx)                 \
  X(cuStreamGetFlags)               \
  X(cuStreamGetId)                  \
  X(cuStreamGetPriority)            \
  X(cuStreamIsCapturing)            \
  X(cuStreamQuery)                  \
  X(cuStreamWriteValue32_v2)        \
  X(cuThreadExchangeStreamCaptureMode)

// Null before the driver for CUDA 12.4.
#define CUDAVIZ_NEWER_DRIVER_FUNCTIONS(X) X(cuFuncGetParamInfo) X(cuKernelGetParamInfo)

#define CUDAVIZ_CUPTI_FUNCTIONS(X)            \
  X(cuptiActivityDisable)                     \
  X(cuptiActivityEnable)                      \
  X(cuptiActivityFlushAll)                    \
  X(cuptiActivityGetNextRecord)               \
  X(cuptiActivityGetNumDroppedRecords)        \
  X(cuptiActivityRegisterCallbacks)           \
  X(cuptiActivityRegisterTimestampCallback)   \
  X(cuptiEnableCallback)                      \
  X(cuptiFinalize)                            \
  X(cuptiGetContextId)                        \
  X(cuptiGetCubinCrc)                         \
  X(cuptiGetResultString)                     \
  X(cuptiGetStreamIdEx)                       \
  X(cuptiGetVersion)                          \
  X(cuptiPCSamplingDisable)                   \
  X(cuptiPCSamplingEnable)                    \
  X(cuptiPCSamplingGetData)                   \
  X(cuptiPCSamplingGetNumStallReasons)        \
  X(cuptiPCSamplingGetStallReasons)           \
  X(cuptiPCSamplingSetConfigurationAttribute) \
  X(cuptiPCSamplingStart)                     \
  X(cuptiPCSamplingStop)                      \
  X(cuptiSubscribe)                           \
  X(cuptiUnsubscribe)

#define CUDAVIZ_POINTER(name) decltype(&::name) name = nullptr;
struct Driver {
  CUDAVIZ_DRIVER_FUNCTIONS(CUDAVIZ_POINTER)
  CUDAVIZ_NEWER_DRIVER_FUNCTIONS(CUDAVIZ_POINTER)
  bool loaded = false;
};
struct Cupti {
  CUDAVIZ_CUPTI_FUNCTIONS(CUDAVIZ_POINTER)
  bool loaded = false;
};
#undef CUDAVIZ_POINTER

extern Driver driver;
extern Cupti cupti;

// It initialises nothing.
inline bool cuda_is_initialised() {
  int count;
  return driver.loaded && driver.cuDeviceGetCount(&count) == CUDA_SUCCESS;
}

// Each throws std::runtime_error with the cause. Neither initialises CUDA.
void load_driver();
void load_cupti(const std::string& path);

}  // namespace cudaviz
