#include "kernels/functions.h"

#include <unordered_map>

#include "core/journal.h"
#include "kernels/handle_cache.h"

namespace cudaviz::functions {
namespace {

struct Launched {
  LeafMutex mutex;
  std::unordered_map<CUfunction, FunctionRecord> by_handle;
  int32_t count = 0;
};
Launched& launched = *new Launched;

// Spares most launches the hashing of a name that may be thousands of bytes long.
HandleCache<Known>& known_by_handle = *new HandleCache<Known>;

struct Request {
  CUfunction function;
  CUlaunchConfig shape;
  bool is_cooperative;
};

Request request_of(const DriverCall& call, const void* parameters) {
  if (call.given != Given::configured_kernel) {
    // A cooperative launch's parameters begin as a plain one's do.
    const auto& p = *static_cast<const cuLaunchCooperativeKernel_params*>(parameters);
    return {p.f,
            {p.gridDimX, p.gridDimY, p.gridDimZ, p.blockDimX, p.blockDimY, p.blockDimZ,
             p.sharedMemBytes, nullptr, nullptr, 0},
            call.given == Given::cooperative_kernel};
  }
  const auto& launch = *static_cast<const cuLaunchKernelEx_params*>(parameters);
  return {launch.f, launch.config ? *launch.config : CUlaunchConfig{}, false};
}

// A launch takes either kind of handle.
int attribute(CUfunction function, CUfunction_attribute which) {
  int value;
  CUdevice device;
  if (!driver.cuFuncGetAttribute(&value, which, function)) return value;
  auto kernel = reinterpret_cast<CUkernel>(function);
  bool is_known = !driver.cuCtxGetDevice(&device) &&
                  !driver.cuKernelGetAttribute(&value, which, kernel, device);
  return is_known ? value : kUnknown;
}

[[gnu::cold]] int32_t id_of(CUfunction function, uint32_t name, bool is_users) {
  std::unique_lock lock(launched.mutex);
  auto entry = launched.by_handle.find(function);
  if (entry != launched.by_handle.end() && entry->second.name == name) return entry->second.id;
  FunctionRecord record;
  record.id = ++launched.count;
  lock.unlock();

  record.name = name;
  record.local_bytes = attribute(function, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES);
  record.carveout = attribute(function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT);
  if (CUmodule module; is_users && !driver.cuFuncGetModule(&module, function)) {
    record.users_module = reinterpret_cast<intptr_t>(module);
  }
  new_functions.add(record);
  lock.lock();
  launched.by_handle[function] = record;
  return record.id;
}

}  // namespace

HOT Known note_launch(const DriverCall& call, const void* parameters, const char* name,
                      bool is_users) {
  CUfunction function = request_of(call, parameters).function;
  return known_by_handle.get(function, [=] {
    uint32_t interned = name ? names::intern(name) : 0;
    return Known{interned ? id_of(function, interned, is_users) : kUnknown, interned};
  });
}

void note_refusal(const DriverCall& call, const void* parameters, const CallRecord& launch,
                  CUresult status) {
  if (status != CUDA_ERROR_INVALID_VALUE && status != CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES &&
      status != CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE) {
    return;
  }
  auto [function, shape, is_cooperative] = request_of(call, parameters);
  if (!function) return;
  RefusedLaunchRecord record;
  record.time_ns = launch.end_ns;
  record.name = launch.name;
  record.stack = launch.stack;
  record.thread = launch.thread;
  record.device = launch.device;
  record.status = status;
  record.grid_x = shape.gridDimX;
  record.grid_y = shape.gridDimY;
  record.grid_z = shape.gridDimZ;
  record.block_x = shape.blockDimX;
  record.block_y = shape.blockDimY;
  record.block_z = shape.blockDimZ;
  record.dynamic_shared_bytes = shape.sharedMemBytes;
  record.static_shared_bytes = attribute(function, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
  record.registers = attribute(function, CU_FUNC_ATTRIBUTE_NUM_REGS);
  record.max_threads = attribute(function, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
  record.max_dynamic_shared_bytes =
      attribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
  record.cooperative = is_cooperative || status == CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE;
  refused_launches.add(record);
}

void forget_module(CUmodule module) {
  doubt_handles();
  std::lock_guard lock(launched.mutex);
  for (auto entry = launched.by_handle.begin(); entry != launched.by_handle.end();) {
    bool is_gone = entry->second.users_module == reinterpret_cast<intptr_t>(module);
    entry = is_gone ? launched.by_handle.erase(entry) : std::next(entry);
  }
}

void forget_handles() {
  doubt_handles();
  std::lock_guard lock(launched.mutex);
  launched.by_handle.clear();
}

void reset() {
  forget_handles();
  std::lock_guard lock(launched.mutex);
  launched.count = 0;
}

}  // namespace cudaviz::functions
