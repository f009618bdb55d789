/** Typed arrays that grow, and searching sorted ones. */

/** Touching fresh memory is most of the cost of opening a trace, so ids take as little as fits. */
export type Ids = Int8Array | Int16Array | Int32Array;
export type Numbers = Float64Array | Ids;

/** `array`, or a wider copy of it, that can hold ids up to `bound`. */
export function holding(array: Ids, bound: number): Ids {
  const Kind = bound < 2 ** 7 ? Int8Array : bound < 2 ** 15 ? Int16Array : Int32Array;
  return Kind.BYTES_PER_ELEMENT > array.BYTES_PER_ELEMENT ? new Kind(array) : array;
}

/** `array`, or a longer copy of it, with room for `length` values. */
export function withRoom<T extends Numbers>(array: T, length: number): T {
  if (length <= array.length) return array;
  const Kind = array.constructor as new (length: number) => T;
  const longer = new Kind(Math.max(length, 2 * array.length + 16));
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
