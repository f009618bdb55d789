/** Typed arrays that grow, and searching sorted ones. */

/** Touching fresh memory is most of the cost of opening a trace, so ids take as little as fits. */
export type Ids = Int8Array | Int16Array | Int32Array;
export type Numbers = Float64Array | Ids;

/** `array`, or a wider copy of it, that can hold ids up to `bound`. */
export function holding(array: Ids, bound: number): Ids {
  const Kind = bound < 2 ** 7 ? Int8Array : bound < 2 ** 15 ? Int16Array : Int32Array;
  return Kind.BYTES_PER_ELEMENT > array.BYTES_PER_ELEMENT ? new Kind(array) : array;
}

/** Copying millions of values would stall a live view, so from this many on they grow in place. */
const LONG = 200_000;
/** Address space that is set aside for that costs no memory. */
const [RESERVED_TIMES, MOST_RESERVED_BYTES] = [128, 2 ** 31 - 8];

/** `array`, or a longer one with its values, with room for `length` of them. */
export function withRoom<T extends Numbers>(array: T, length: number): T {
  if (length <= array.length) return array;
  const Kind = array.constructor as new (buffer: ArrayBuffer, at: number, length: number) => T;
  const room = Math.max(length, 2 * array.length + 16);
  const size = room * array.BYTES_PER_ELEMENT;
  const buffer = array.buffer as ArrayBuffer;
  if (buffer.resizable && size <= buffer.maxByteLength) {
    buffer.resize(size);
    return new Kind(buffer, 0, room);
  }
  const maxByteLength = Math.max(size, Math.min(RESERVED_TIMES * size, MOST_RESERVED_BYTES));
  const options = array.length < LONG ? undefined : { maxByteLength };
  const longer = new Kind(new ArrayBuffer(size, options), 0, room);
  longer.set(array);
  return longer;
}

/** How many of the first `length` indices pass a test that later ones can only fail. */
export function countWhile(length: number, passes: (index: number) => boolean): number {
  let low = 0;
  for (let high = length; low < high; ) {
    const middle = (low + high) >>> 1;
    if (passes(middle)) low = middle + 1;
    else high = middle;
  }
  return low;
}

interface Lookup<K, V> {
  get(key: K): V | undefined;
  set(key: K, value: V): unknown;
}

/** The value under a key, made and stored if there is none. */
export function entry<K, V>(map: Lookup<K, V>, key: K, make: () => NoInfer<V>): V {
  let value = map.get(key);
  if (value === undefined) {
    value = make();
    map.set(key, value);
  }
  return value;
}
