// The scans for NaNs and infinities.

enum { kRaisesAlarm = 1, kOnlyOnAlarm = 2, kSkipsConstants = 4, kStopsAtNan = 8 };

struct Floats {
  Answer answer;
  // The scans of one operation share a ticket, which the alarm holds once an output has any.
  u64 ticket;
  unsigned flags, input_count;
  View array, inputs[kInputs];
};
__device__ u64 alarms[kSlots];

// A bit for each number that is one.
struct Lanes {
  unsigned nan, infinity;
};

template <int Bytes>
__device__ void classify(u64 bits, int lane, bool skips_constants, Lanes& lanes) {
  constexpr u64 kAll = ~0ull >> (64 - 8 * Bytes);
  constexpr u64 kInfinite = Bytes == 2 ? 0x7C00 : Bytes == 4 ? 0x7F800000 : 0x7FF0000000000000;
  constexpr u64 kNumPys = Bytes == 2 ? 0x7E00 : Bytes == 4 ? 0x7FC00000 : 0x7FF8000000000000;
  u64 magnitude = bits & kAll >> 1;
  // Arithmetic makes neither NumPy's constant nor the bits of the integer -1.
  if (magnitude > kInfinite && !(skips_constants && (bits == kNumPys || bits == kAll))) {
    lanes.nan |= 1 << lane;
  }
  if (magnitude == kInfinite) lanes.infinity |= 1 << lane;
}

// A complex number takes the lane of its real part.
__device__ Lanes of_whole_numbers(Lanes lanes, bool is_complex) {
  if (!is_complex) return lanes;
  unsigned nan = (lanes.nan | lanes.nan >> 1) & 0x55;
  return {nan, (lanes.infinity | lanes.infinity >> 1) & 0x55 & ~nan};
}

template <int Bytes>
__device__ Lanes lanes_of(uint4 chunk, bool is_complex, bool skips_constants) {
  Lanes lanes{};
  const unsigned words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
  for (int lane = 0; lane < 16 / Bytes; ++lane) {
    u64 bits = words[lane * Bytes / 4];
    if (Bytes == 2) bits = bits >> lane % 2 * 16 & 0xFFFF;
    if (Bytes == 8) bits |= u64(words[lane * Bytes / 4 | 1]) << 32;
    classify<Bytes>(bits, lane, skips_constants, lanes);
  }
  return of_whole_numbers(lanes, is_complex);
}

template <int Bytes>
__device__ bool may_have_any(uint4 chunk) {
  constexpr unsigned kExponents = Bytes == 2 ? 0x7C007C00 : Bytes == 4 ? 0x7F800000 : 0x7FF00000;
  constexpr unsigned kLowest = Bytes == 2 ? 0x04000400 : Bytes == 4 ? 0x00800000 : 0x00100000;
  // An exponent of all ones carries into its sign's place.
  auto carried = [](unsigned word) { return (word & kExponents) + kLowest; };
  unsigned signs = carried(chunk.y) | carried(chunk.w);
  if (Bytes < 8) signs |= carried(chunk.x) | carried(chunk.z);
  return signs & (Bytes == 2 ? 0x80008000 : 0x80000000);
}

__device__ __noinline__ Lanes element_of(const View& view, u64 index, bool skips_constants) {
  Lanes lanes{};
  u64 address = locate(view, index);
  int bytes = view.float_bytes;
#pragma unroll 1
  for (int part = 0; bytes && part * bytes < view.bytes; ++part) {
    u64 bits = bits_at(address + part * bytes, bytes);
    if (bytes == 2) classify<2>(bits, part, skips_constants, lanes);
    if (bytes == 4) classify<4>(bits, part, skips_constants, lanes);
    if (bytes == 8) classify<8>(bits, part, skips_constants, lanes);
  }
  return of_whole_numbers(lanes, true);
}

// A NaN is new where no input is one, and an infinity where all inputs are finite.
__device__ void drop_passed_on(Lanes& made, Lanes input) {
  made.nan &= ~input.nan;
  made.infinity &= ~(input.nan | input.infinity);
}

__device__ bool is_packed(const View& view) {
  return view.axes == 1 && view.strides[0] == view.bytes && view.address % 16 == 0;
}

__device__ void look_at(const Floats& scan, u64 index, Found& found) {
  Lanes made = element_of(scan.array, index, scan.flags & kSkipsConstants);
#pragma unroll 1
  for (int input = 0; input < scan.input_count && (made.nan | made.infinity); ++input) {
    drop_passed_on(made, element_of(scan.inputs[input], index, false));
  }
  if (made.nan) found.add(kNan, index);
  if (made.infinity) found.add(kInfinity, index);
}

template <int Bytes>
__device__ void look_at_chunk(const Floats& scan, u64 at, uint4 chunk, Found& found) {
  int parts = scan.array.bytes / Bytes, elements = 16 / scan.array.bytes;
  Lanes made = lanes_of<Bytes>(chunk, parts > 1, scan.flags & kSkipsConstants);
  bool has_others = false;
#pragma unroll 1
  for (int input = 0; input < scan.input_count && (made.nan | made.infinity); ++input) {
    const View& view = scan.inputs[input];
    if (view.bytes == scan.array.bytes && view.float_bytes == Bytes && is_packed(view)) {
      drop_passed_on(made, lanes_of<Bytes>(((const uint4*)view.address)[at], parts > 1, false));
    } else {
      has_others |= view.float_bytes != 0;
    }
  }
  if (!(made.nan | made.infinity)) return;
  if (has_others) {
#pragma unroll 1
    for (int element = 0; element < elements; ++element)
      look_at(scan, at * elements + element, found);
    return;
  }
  if (made.nan) found.add(kNan, at * elements + (__ffs(made.nan) - 1) / parts, __popc(made.nan));
  if (made.infinity) {
    found.add(kInfinity, at * elements + (__ffs(made.infinity) - 1) / parts, __popc(made.infinity));
  }
}

template <int Bytes>
__device__ void scan_floats(const Floats& scan) {
  u64& alarm = alarms[scan.ticket % kSlots];
  if (scan.flags & kOnlyOnAlarm && alarm != scan.ticket) {
    if (!first_thread()) publish(scan.answer.verdict, false);
    return;
  }
  Found found;
  const uint4* chunks = (const uint4*)scan.array.address;
  u64 count = is_packed(scan.array) ? scan.array.size * scan.array.bytes / 16 : 0;
  // Two loads at a time keep the memory busy.
  for (u64 at = first_thread(), step = all_threads(); at < count; at += 2 * step) {
    uint4 one = chunks[at], other = at + step < count ? chunks[at + step] : uint4{};
    if (may_have_any<Bytes>(one)) look_at_chunk<Bytes>(scan, at, one, found);
    if (may_have_any<Bytes>(other)) look_at_chunk<Bytes>(scan, at + step, other, found);
    if (found.count[kNan] && scan.flags & kStopsAtNan) break;
  }
  u64 rest = count * 16 / scan.array.bytes;
  for (u64 index = rest + first_thread(); index < scan.array.size; index += all_threads()) {
    look_at(scan, index, found);
  }
  if (!add_up(found, scan.answer)) return;
  found = settle(scan.answer);
#pragma unroll
  for (int kind = 0; kind < 2; ++kind) {
#pragma unroll 1
    for (int each = 0; found.count[kind] && each <= scan.input_count; ++each) {
      const View& view = each ? scan.inputs[each - 1] : scan.array;
      copy_element(scan.answer.verdict->values[kind][each], view, ~found.inverted_first[kind]);
    }
  }
  bool has_any = found.count[kNan] || found.count[kInfinity];
  if (has_any && scan.flags & kRaisesAlarm) alarm = scan.ticket;
  publish(scan.answer.verdict, has_any);
}

#if __CUDA_ARCH__ >= 700
#define IN_PLACE __grid_constant__
#else
#define IN_PLACE
#endif
#define SCAN(bytes)                                                                   \
  extern "C" __global__ void cudaviz_scan_floats##bytes(const IN_PLACE Floats scan) { \
    scan_floats<bytes>(scan);                                                         \
  }
SCAN(2)
SCAN(4)
SCAN(8)
