// The probes of the checks.

// Guards

struct Guarded {
  Answer answer;
  u64 start, size, before, after;
};

// Differs with the address, so that copying one array's guard onto another's shows. Read as
// floats these bytes are small and not zero, so that adding and scaling both change them.
__device__ unsigned char pattern(u64 address) {
  return 0x88 + unsigned((address * 0x9E3779B97F4A7C15ull) >> 40) % 48;
}
__device__ bool changed(u64 address) { return *(unsigned char*)address != pattern(address); }
__device__ void reset(u64 address) { *(unsigned char*)address = pattern(address); }

extern "C" __global__ void cudaviz_fill_guards(Guarded array) {
  for (u64 i = threadIdx.x; i < array.before; i += blockDim.x) reset(array.start - 1 - i);
  for (u64 i = threadIdx.x; i < array.after; i += blockDim.x) reset(array.start + array.size + i);
}

// Its counts are how far the damage reaches, before the array and after it.
extern "C" __global__ void cudaviz_read_guards(Guarded array) {
  __shared__ unsigned under, over;
  if (threadIdx.x == 0) under = over = 0;
  __syncthreads();
  for (unsigned i = threadIdx.x; i < array.before; i += blockDim.x)
    if (changed(array.start - 1 - i)) atomicMax(&under, i + 1);
  for (unsigned i = threadIdx.x; i < array.after; i += blockDim.x)
    if (changed(array.start + array.size + i)) atomicMax(&over, i + 1);
  __syncthreads();
  if (threadIdx.x) return;
  array.answer.verdict->count[0] = under;
  array.answer.verdict->count[1] = over;
  publish(array.answer.verdict, under || over);
}

// Indices out of range

struct Indices {
  Answer answer;
  i64 length;
  View array;
};

extern "C" __global__ void cudaviz_scan_indices(const Indices scan) {
  Found found;
  for (u64 index = first_thread(); index < scan.array.size; index += all_threads()) {
    int unused = 64 - 8 * scan.array.bytes;
    u64 bits = bits_at(locate(scan.array, index), scan.array.bytes);
    i64 value = i64(bits << unused) >> unused;
    bool is_inside =
        scan.array.is_signed ? -scan.length <= value && value < scan.length : bits < scan.length;
    if (!is_inside) found.add(0, index);
  }
  if (!add_up(found, scan.answer)) return;
  found = settle(scan.answer);
  if (found.count[0]) {
    copy_element(scan.answer.verdict->values[0][0], scan.array, ~found.inverted_first[0]);
  }
  publish(scan.answer.verdict, found.count[0]);
}

// What an upload brought

struct Uploaded {
  Answer answer;
  u64 address, words, step, expected;
};

extern "C" __global__ void cudaviz_fingerprint(Uploaded copy) {
  Found found;
  for (u64 index = first_thread() * copy.step; index < copy.words;
       index += all_threads() * copy.step)
    found.count[0] += ((const unsigned*)copy.address)[index] * (2 * index + 1);
  if (!add_up(found, copy.answer)) return;
  publish(copy.answer.verdict, settle(copy.answer).count[0] != copy.expected);
}
