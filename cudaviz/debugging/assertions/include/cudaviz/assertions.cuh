// Device assertions that report to cudaviz and spare the CUDA context.
//
//   __global__ void gather(const int* index, int n, CUDAVIZ_KERNEL_ARGS) {
//     CUDAVIZ_KERNEL_ASSERT(index[threadIdx.x] < n, cudaviz_assertions, cudaviz_generation);
//   }
//
// Pass `cudaviz.registry.assertions_ptr()` and the result of `cudaviz.registry.insert(...)`.
// With a null pointer the macro is CUDA's own assertion. Compiles with nvcc and NVRTC.
#ifndef CUDAVIZ_ASSERTIONS_CUH
#define CUDAVIZ_ASSERTIONS_CUH

#ifndef __CUDACC_RTC__
#include <assert.h>
#endif

// capture/assertions/mailbox.py has the same layout.
namespace cudaviz_device {

typedef unsigned long long Wide;

enum { kLaunchSlots = 1900, kSlots = 2000, kProbes = 100, kTextBytes = 512, kMapCells = 256 };
enum Mode { kPlain, kRecover, kTrap };

// Written by the first failing thread, in host memory, which outlives the context.
struct Report {
  unsigned ready, trapped, line, block[3], thread[3], grid[3];
  Wide grid_id, caller;
  char message[kTextBytes], file[kTextBytes], function[kTextBytes];
};

struct HostBox {
  unsigned alarm, compiled_mode, explicit_mode, unused;
  Report reports[kSlots];
};

// Counted by every failing thread, in device memory, where atomics are quick.
struct Tally {
  Wide key, threads;
  unsigned map[kMapCells];
};

struct Mailbox {
  HostBox* host;
  Wide unused;
  Tally tallies[kSlots];
};

struct Site {
  const char *message, *file, *function;
  unsigned line;
};

static __device__ inline Wide mix(Wide hash, Wide value) {
  hash = (hash ^ value) * 0x9E3779B97F4A7C15ULL;
  return hash ^ (hash >> 31);
}

// The slot of `key` among `count` from `first`, or -1 if they are full.
static __device__ inline int find_slot(Mailbox* box, Wide key, int first, int count, bool& is_new) {
  key |= 1;
#pragma unroll 1
  for (int probe = 0; probe < kProbes; ++probe) {
    int slot = first + (int)(((unsigned)(key >> 33) + probe) % count);
    Wide found = *(volatile Wide*)&box->tallies[slot].key;
    if (!found) found = atomicCAS(&box->tallies[slot].key, 0ULL, key);
    is_new = !found;
    if (is_new || found == key) return slot;
  }
  return -1;
}

// Which of `parts` equal parts of `count` holds `index`, without the registers of a wide division.
static __device__ inline unsigned part_of(unsigned index, unsigned count, unsigned parts) {
  if (count >> 24) index >>= 8, count = (count >> 8) + 1;
  return index * parts / count;
}

static __device__ inline unsigned map_cell() {
  unsigned height = gridDim.y * gridDim.z, rows = height < 16 ? height : 16;
  unsigned columns = gridDim.x < kMapCells / rows ? gridDim.x : kMapCells / rows;
  return part_of(blockIdx.y + gridDim.y * blockIdx.z, height, rows) * columns +
         part_of(blockIdx.x, gridDim.x, columns);
}

static __device__ inline void copy_text(volatile char* target, const char* text) {
  int length = 0;
#pragma unroll 1
  for (; length < kTextBytes - 1 && text[length]; ++length) target[length] = text[length];
  target[length] = 0;
}

static __device__ inline void write_report(volatile Report& report, const Site& site) {
  report.line = site.line;
  report.block[0] = blockIdx.x, report.block[1] = blockIdx.y, report.block[2] = blockIdx.z;
  report.thread[0] = threadIdx.x, report.thread[1] = threadIdx.y, report.thread[2] = threadIdx.z;
  report.grid[0] = gridDim.x, report.grid[1] = gridDim.y, report.grid[2] = gridDim.z;
  copy_text(report.message, site.message);
  copy_text(report.file, site.file);
  copy_text(report.function, site.function);
}

// The driver gives only a cooperative launch the workspace of its grid-wide barrier.
static __device__ inline bool is_cooperative() {
  unsigned high, low;
  asm volatile("mov.u32 %0, %%envreg1;" : "=r"(high));
  asm volatile("mov.u32 %0, %%envreg2;" : "=r"(low));
  return high || low;
}

// Returns whether the thread may leave quietly.
static __device__ inline bool note(Mailbox* box, const Site& site, Wide caller, bool is_explicit,
                                   bool may_hang) {
  Wide grid_id, site_key = mix(mix(site.line, (Wide)site.message), (Wide)site.file);
  asm volatile("mov.u64 %0, %%gridid;" : "=l"(grid_id));
  bool is_first;
  int slot = find_slot(box, mix(mix(site_key, grid_id), caller), 0, kLaunchSlots, is_first);
  // With too many failed launches unread, the rest are counted by site alone.
  if (slot < 0) slot = find_slot(box, site_key, kLaunchSlots, kSlots - kLaunchSlots, is_first);
  if (slot < 0) return false;
  atomicAdd(&box->tallies[slot].threads, 1ULL);
  atomicAdd(&box->tallies[slot].map[map_cell()], 1U);
  if (!is_first) return true;

  volatile HostBox* host = box->host;
  unsigned mode = is_explicit ? host->explicit_mode : host->compiled_mode;
  if (mode == kPlain) return false;
  bool traps = mode == kTrap || may_hang || is_cooperative();
  volatile Report& report = host->reports[slot];
  write_report(report, site);
  report.grid_id = grid_id;
  report.caller = caller;
  report.trapped = traps;
  __threadfence_system();
  report.ready = 1;
  __threadfence_system();
  host->alarm = 1;
  __threadfence_system();
  return !traps;
}

// Never inlined, so that a passing assertion costs what CUDA's own does.
static __device__ __noinline__ __attribute__((noreturn)) void fail(
    void* box, Wide caller, bool is_explicit, bool may_hang, const char* message, const char* file,
    unsigned line, const char* function) {
#ifdef __CUDA_ARCH__
  Site site = {message, file, function, line};
  if (box && note((Mailbox*)box, site, caller, is_explicit, may_hang)) asm volatile("exit;");
#if defined(NDEBUG)
  __trap();
#elif defined(__CUDACC_RTC__)
  __assertfail(message, file, line, function, sizeof(char));
#else
  __assert_fail(message, file, line, function);
#endif
#endif
  __builtin_unreachable();
}

}  // namespace cudaviz_device

#define CUDAVIZ_KERNEL_ARGS void *cudaviz_assertions, unsigned long long cudaviz_generation

#define CUDAVIZ_CHECK_(condition, text, pointer, generation, is_explicit, may_hang)         \
  ((condition) ? (void)0                                                                    \
               : cudaviz_device::fail((void*)(pointer), generation, is_explicit, may_hang, \
                                      text, __FILE__, __LINE__, __FUNCTION__))

// The failing thread leaves the kernel.
#define CUDAVIZ_KERNEL_ASSERT(condition, pointer, generation) \
  CUDAVIZ_CHECK_(condition, #condition, pointer, generation, true, false)

// For a thread that others wait for, such as one that holds a lock: reports, then traps.
#define CUDAVIZ_KERNEL_ASSERT_OR_TRAP(condition, pointer, generation) \
  CUDAVIZ_CHECK_(condition, #condition, pointer, generation, true, true)

#endif
