#include "cuda/driver_calls.h"

namespace cudaviz {

#define ID(name) CUPTI_DRIVER_TRACE_CBID_##name
#define AT(name, field) static_cast<int>(offsetof(name##_params, field))
#define CALL(name, role) {ID(name), Role::role}
#define BOTH_FORMS(name, suffix, role, stream_at, event_at, ...)         \
  {ID(name), Role::role, stream_at, event_at, false, __VA_ARGS__}, {     \
    ID(name##suffix), Role::role, stream_at, event_at, true, __VA_ARGS__ \
  }
#define ON_STREAM(name, role, ...) \
  BOTH_FORMS(name, _ptsz, role, AT(name, hStream), kAbsent, __VA_ARGS__)
#define ON_DEFAULT_STREAM(name, role, ...) \
  BOTH_FORMS(name, _ptds, role, kAbsent, kAbsent, __VA_ARGS__)
#define WITH_EVENT(name, role) BOTH_FORMS(name, _ptsz, role, AT(name, hStream), AT(name, hEvent))

const std::vector<DriverCall>& driver_calls() {
  static const auto& table = *new std::vector<DriverCall>{
      ON_STREAM(cuLaunchKernel, launch, Given::kernel),
      ON_STREAM(cuLaunchCooperativeKernel, launch, Given::cooperative_kernel),
      BOTH_FORMS(cuLaunchKernelEx, _ptsz, launch_with_config, kAbsent, kAbsent,
                 Given::configured_kernel),
      ON_STREAM(cuGraphLaunch, graph_launch, Given::graph),
      CALL(cuModuleUnload, unload_module),
      CALL(cuLibraryUnload, unload_library),

      ON_STREAM(cuMemcpyAsync, async_copy, Given::target_and_source),
      ON_STREAM(cuMemcpyPeerAsync, peer_copy, Given::target_and_source),
      ON_STREAM(cuMemcpyHtoDAsync_v2, async_copy, Given::target_and_source, Direction::upload),
      ON_STREAM(cuMemcpyDtoHAsync_v2, async_copy, Given::target_and_source, Direction::download),
      ON_STREAM(cuMemcpyDtoDAsync_v2, async_copy, Given::target_and_source),
      ON_STREAM(cuMemcpyHtoAAsync_v2, async_copy, Given::target_and_source),
      ON_STREAM(cuMemcpyAtoHAsync_v2, async_copy, Given::target_and_source),
      ON_STREAM(cuMemcpy2DAsync_v2, async_copy, Given::plane),
      ON_STREAM(cuMemcpy3DAsync_v2, async_copy, Given::volume),
      ON_STREAM(cuMemcpy3DPeerAsync, async_copy, Given::peer_volume),
      ON_STREAM(cuMemcpyBatchAsync, async_copy, Given::batch),
      ON_STREAM(cuMemcpyBatchAsync_v2, async_copy, Given::batch),
      ON_STREAM(cuMemcpy3DBatchAsync, async_copy, Given::volume_batch),
      ON_STREAM(cuMemcpy3DBatchAsync_v2, async_copy, Given::volume_batch),
      ON_STREAM(cuMemsetD8Async, async_copy, Given::target),
      ON_STREAM(cuMemsetD16Async, async_copy, Given::target),
      ON_STREAM(cuMemsetD32Async, async_copy, Given::target),
      ON_STREAM(cuMemsetD2D8Async, async_copy, Given::target),
      ON_STREAM(cuMemsetD2D16Async, async_copy, Given::target),
      ON_STREAM(cuMemsetD2D32Async, async_copy, Given::target),
      // Despite their names, these may return before the GPU has done them.
      ON_DEFAULT_STREAM(cuMemcpyPeer, peer_copy, Given::target_and_source),
      ON_DEFAULT_STREAM(cuMemcpy3DPeer, async_copy, Given::peer_volume),
      ON_DEFAULT_STREAM(cuMemcpyDtoD_v2, async_copy, Given::target_and_source),
      ON_DEFAULT_STREAM(cuMemcpyDtoA_v2, async_copy, Given::target_and_source),
      ON_DEFAULT_STREAM(cuMemcpyAtoD_v2, async_copy, Given::target_and_source),
      ON_DEFAULT_STREAM(cuMemcpyAtoA_v2, async_copy, Given::target_and_source),
      ON_DEFAULT_STREAM(cuMemsetD8_v2, async_copy, Given::target),
      ON_DEFAULT_STREAM(cuMemsetD16_v2, async_copy, Given::target),
      ON_DEFAULT_STREAM(cuMemsetD32_v2, async_copy, Given::target),
      ON_DEFAULT_STREAM(cuMemsetD2D8_v2, async_copy, Given::target),
      ON_DEFAULT_STREAM(cuMemsetD2D16_v2, async_copy, Given::target),
      ON_DEFAULT_STREAM(cuMemsetD2D32_v2, async_copy, Given::target),

      ON_DEFAULT_STREAM(cuMemcpy, blocking_copy, Given::target_and_source),
      ON_DEFAULT_STREAM(cuMemcpyHtoD_v2, blocking_copy, Given::target_and_source,
                        Direction::upload),
      ON_DEFAULT_STREAM(cuMemcpyDtoH_v2, blocking_copy, Given::target_and_source,
                        Direction::download),
      ON_DEFAULT_STREAM(cuMemcpyHtoA_v2, blocking_copy, Given::target_and_source),
      ON_DEFAULT_STREAM(cuMemcpyAtoH_v2, blocking_copy, Given::target_and_source),
      ON_DEFAULT_STREAM(cuMemcpy2D_v2, blocking_copy, Given::plane),
      ON_DEFAULT_STREAM(cuMemcpy2DUnaligned_v2, blocking_copy, Given::plane),
      ON_DEFAULT_STREAM(cuMemcpy3D_v2, blocking_copy, Given::volume),

      CALL(cuCtxSynchronize, device_sync),
      CALL(cuCtxSynchronize_v2, device_sync),
      ON_STREAM(cuStreamSynchronize, stream_sync),
      ON_STREAM(cuStreamQuery, stream_query),
      {ID(cuEventSynchronize), Role::event_sync, kAbsent, AT(cuEventSynchronize, hEvent)},
      {ID(cuEventQuery), Role::event_query, kAbsent, AT(cuEventQuery, hEvent)},
      WITH_EVENT(cuEventRecord, event_record),
      WITH_EVENT(cuEventRecordWithFlags, event_record),
      WITH_EVENT(cuStreamWaitEvent, stream_wait_event),

      ON_STREAM(cuStreamBeginCapture, capture_begin),
      ON_STREAM(cuStreamBeginCapture_v2, capture_begin),
      ON_STREAM(cuStreamBeginCaptureToGraph, capture_begin),
      ON_STREAM(cuStreamEndCapture, capture_end),

      // The calls below keep what matters to us in their first arguments.
      CALL(cuStreamCreate, stream_create),
      CALL(cuStreamCreateWithPriority, stream_create),
      CALL(cuStreamDestroy_v2, stream_destroy),

      CALL(cuCtxCreate_v2, context_create),
      CALL(cuCtxCreate_v3, context_create),
      CALL(cuCtxCreate_v4, context_create),
      CALL(cuCtxDestroy_v2, context_destroy),
      CALL(cuCtxPushCurrent_v2, context_push),
      CALL(cuCtxPopCurrent_v2, context_pop),
      CALL(cuCtxSetCurrent, context_set),
      CALL(cuDevicePrimaryCtxRetain, primary_retain),
      CALL(cuDevicePrimaryCtxRelease, primary_release),
      CALL(cuDevicePrimaryCtxRelease_v2, primary_release),
      CALL(cuDevicePrimaryCtxReset, primary_reset),
      CALL(cuDevicePrimaryCtxReset_v2, primary_reset),
      CALL(cuCtxEnablePeerAccess, peer_enable),
      CALL(cuCtxDisablePeerAccess, peer_disable),

      CALL(cuMemAlloc_v2, allocate),
      CALL(cuMemAllocManaged, allocate),
      ON_STREAM(cuMemAllocAsync, allocate),
      ON_STREAM(cuMemAllocFromPoolAsync, allocate),
      CALL(cuMemAllocPitch_v2, allocate_pitched),
      CALL(cuMemHostAlloc, allocate_host),
      CALL(cuMemAllocHost_v2, allocate_host),
      CALL(cuMemFree_v2, free),
      CALL(cuMemFreeHost, free_host),
      ON_STREAM(cuMemFreeAsync, free),
      CALL(cuMemMap, map),
      CALL(cuMemUnmap, unmap),

      CALL(cuGraphInstantiate_v2, graph_instantiate),
      CALL(cuGraphInstantiateWithFlags, graph_instantiate),
      BOTH_FORMS(cuGraphInstantiateWithParams, _ptsz, graph_instantiate, kAbsent, kAbsent),
      CALL(cuGraphExecUpdate_v2, graph_update),
      CALL(cuGraphExecDestroy, graph_destroy),
      {ID(cuIpcGetMemHandle), Role::export_memory, kAbsent, kAbsent, false, Given::exported},
      {ID(cuTexObjectCreate), Role::texture_create, kAbsent, kAbsent, false, Given::resource},

      CALL(cuMemCreate, prepare_memory),
      CALL(cuMemSetAccess, prepare_memory),
      CALL(cuMemRelease, release_memory),
      CALL(cuMemPoolTrimTo, release_memory),
      CALL(cuMemHostRegister_v2, pin),
      CALL(cuMemHostUnregister, unpin),
      CALL(cuModuleLoad, load_module),
      CALL(cuModuleLoadData, load_module),
      CALL(cuModuleLoadDataEx, load_module),
      CALL(cuModuleLoadFatBinary, load_module),
      CALL(cuModuleGetFunction, find_function),
      CALL(cuLibraryLoadData, load_module),
      CALL(cuLibraryLoadFromFile, load_module),
      CALL(cuLibraryGetModule, find_function),
      CALL(cuKernelGetFunction, find_function),
      CALL(cuLinkComplete, load_module),
      CALL(cuMemGetInfo_v2, memory_query),
  };
  return table;
}

}  // namespace cudaviz
