// What all probes share. It goes before each source here. Python packs the same structs.
typedef unsigned long long u64;
typedef long long i64;

enum { kSlots = 4096, kAxes = 6, kInputs = 5, kClean = 1, kNews = 2, kNan = 0, kInfinity = 1 };

// In the host's memory. `state` is written last.
struct Verdict {
  u64 state, count[2], first[2];
  // At each first index: the array's own element, then each input's.
  unsigned char values[2][1 + kInputs][16];
};
struct Answer {
  Verdict* verdict;
  u64 slot;
};

// What the blocks of one launch have found so far. It is all zeros between launches.
struct Tally {
  u64 count[2], inverted_first[2], blocks_done;
};
__device__ Tally tallies[kSlots];

struct View {
  u64 address;
  i64 size;
  // `float_bytes` is of one part of a complex number, and 0 for other types.
  unsigned char bytes, float_bytes, is_signed, axes;
  i64 shape[kAxes], strides[kAxes];
};

__device__ __noinline__ u64 locate(const View& view, u64 index) {
  u64 address = view.address;
#pragma unroll 1
  for (int axis = view.axes - 1; axis > 0; --axis) {
    address += i64(index % view.shape[axis]) * view.strides[axis];
    index /= view.shape[axis];
  }
  return address + i64(index) * view.strides[0];
}

__device__ u64 bits_at(u64 address, int bytes) {
  if (bytes == 4) return *(const unsigned*)address;
  if (bytes == 8) return *(const u64*)address;
  return bytes == 2 ? *(const unsigned short*)address : *(const unsigned char*)address;
}

__device__ void publish(Verdict* verdict, bool has_news) {
  __threadfence_system();
  *(volatile u64*)&verdict->state = has_news ? kNews : kClean;
}

struct Found {
  u64 count[2] = {}, inverted_first[2] = {};

  __device__ void add(int kind, u64 index, u64 amount = 1) {
    count[kind] += amount;
    inverted_first[kind] = max(inverted_first[kind], ~index);
  }
};

// All threads call it. It is true in one thread of the last block, once the tally is complete.
__device__ bool add_up(Found found, const Answer& answer) {
  Tally& tally = tallies[answer.slot];
#pragma unroll
  for (int kind = 0; kind < 2; ++kind) {
    u64 count = found.count[kind], first = found.inverted_first[kind];
    if (!__any_sync(~0u, count != 0)) continue;
    for (int distance = 16; distance; distance /= 2) {
      count += __shfl_down_sync(~0u, count, distance);
      first = max(first, __shfl_down_sync(~0u, first, distance));
    }
    if (threadIdx.x % 32) continue;
    atomicAdd(&tally.count[kind], count);
    atomicMax(&tally.inverted_first[kind], first);
    __threadfence();
  }
  __syncthreads();
  if (threadIdx.x || atomicAdd(&tally.blocks_done, 1ull) != gridDim.x - 1) return false;
  __threadfence();
  tally.blocks_done = 0;
  return true;
}

// Moves a tally to the verdict, and gives what it held.
__device__ Found settle(const Answer& answer) {
  Found found;
#pragma unroll
  for (int kind = 0; kind < 2; ++kind) {
    found.count[kind] = atomicExch(&tallies[answer.slot].count[kind], 0ull);
    found.inverted_first[kind] = atomicExch(&tallies[answer.slot].inverted_first[kind], 0ull);
    answer.verdict->count[kind] = found.count[kind];
    answer.verdict->first[kind] = ~found.inverted_first[kind];
  }
  return found;
}

__device__ void copy_element(unsigned char* target, const View& view, u64 index) {
  const unsigned char* source = (const unsigned char*)locate(view, index);
#pragma unroll 1
  for (int byte = 0; byte < view.bytes; ++byte) target[byte] = source[byte];
}

__device__ u64 first_thread() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ u64 all_threads() { return u64(gridDim.x) * blockDim.x; }
