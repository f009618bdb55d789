/** Reads what cudaviz/views/viewer/column_codec.py writes. */

import type { Numbers } from "./arrays.ts";
import type { KernelFigures, Listing } from "./kernels.ts";
import type { Gpu, Info, Rows, Summary } from "./rows.ts";

interface ColumnBase {
  /** Where the values and the validity bitmap start in the body. */
  at: number;
  valid?: number;
  labels?: string[];
}

interface PlainColumn extends ColumnBase {
  codec: "plain";
  bits: 1 | 32 | 64;
  skip: number;
  time: boolean;
}

interface PackedColumn extends ColumnBase {
  codec: "packed";
  planes: number;
  least: number;
  /** No value is further from zero. */
  bound: number;
  /** Set if the planes hold differences from the row before. */
  first?: number;
  /** Set if they hold differences from another column. */
  near?: string;
  /** Set if they hold indices into these. */
  values?: number[];
}

export type EncodedColumn = PlainColumn | PackedColumn;

export interface EncodedFrame {
  length: number;
  columns: Partial<Record<string, EncodedColumn>>;
}

export interface Shares {
  sentence: string;
  parts: Record<string, number>;
}

export interface Packet {
  origin: bigint;
  info: Info;
  /** Only a whole trace has one. A batch of new rows has none. */
  summary?: Summary;
  /** Where the time went. Null if the trace does not tell. */
  headline?: Shares | null;
  /** What the memory was for at the peak. Null unless that is worth lowering. */
  peak?: Shares | null;
  host_libraries?: string;
  library_names?: Partial<Record<string, string>>;
  /** By full name, where that differs. A batch has those that are new or have changed. */
  short_names?: Record<string, string>;
  kernel_figures?: KernelFigures[];
  /** The costliest first. */
  listings?: Listing[];
  gpus?: Gpu[];
  /** What to say in the place of findings, and whether that is an assurance. */
  no_findings?: string;
  all_clear?: boolean;
  rows: Partial<Rows>;
  frames: Record<string, EncodedFrame>;
  body: Uint8Array;
}

export async function readPacket(bytes: Uint8Array<ArrayBuffer>): Promise<Packet> {
  const sizes = new DataView(bytes.buffer, bytes.byteOffset, 12);
  const [headerSize, sentSize, bodySize] = [0, 4, 8].map((at) => sizes.getUint32(at, true));
  const sent = bytes.subarray(12, 12 + sentSize);
  const [text, body] = await Promise.all([
    sentSize === headerSize ? sent : inflate(sent, headerSize),
    inflate(bytes.subarray(12 + sentSize), bodySize),
  ]);
  const header = JSON.parse(new TextDecoder().decode(text));
  return { ...header, origin: BigInt(header.origin_ns), body };
}

async function inflate(bytes: Uint8Array<ArrayBuffer>, size: number): Promise<Uint8Array> {
  const { readable, writable } = new DecompressionStream("deflate");
  const writer = writable.getWriter();
  // The reader meets the same error, and reports it.
  Promise.all([writer.write(bytes), writer.close()]).catch(() => {});
  const reader = readable.getReader();
  const inflated = new Uint8Array(size);
  for (let filled = 0; ; ) {
    const { value } = await reader.read();
    if (!value) return inflated;
    inflated.set(value, filled);
    filled += value.length;
  }
}

export function fromBase64(text: string): Uint8Array<ArrayBuffer> {
  const native = (Uint8Array as { fromBase64?(text: string): Uint8Array<ArrayBuffer> }).fromBase64;
  if (native) return native(text);
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
  return bytes;
}

/** Fills `out` with a column's values. `near` is the column that it is stored relative to. */
export function decodeColumn(packet: Packet, column: EncodedColumn, out: Numbers, near?: Numbers) {
  if (column.codec === "plain") decodePlain(packet, column, out);
  else decodePacked(packet.body, column, out, near);
  if (column.valid === undefined) return;
  const missing = out instanceof Float64Array ? Number.NaN : -1;
  const skip = column.codec === "plain" ? column.skip : 0;
  const valid = packet.body.subarray(column.valid);
  for (let i = 0; i < out.length; i++) {
    const index = i + skip;
    if (index % 8 === 0 && valid[index >> 3] === 0xff) i += 7;
    else if (!bit(valid, index)) out[i] = missing;
  }
}

function bit(bitmap: Uint8Array, index: number): number {
  return (bitmap[index >> 3] >> (index & 7)) & 1;
}

function decodePlain({ body, origin }: Packet, column: PlainColumn, out: Numbers): void {
  if (column.bits === 1) {
    const bitmap = body.subarray(column.at);
    for (let i = 0; i < out.length; i++) out[i] = bit(bitmap, i + column.skip);
    return;
  }
  const start = body.byteOffset + column.at + (column.skip * column.bits) / 8;
  const words = new Int32Array(body.buffer, start, (out.length * column.bits) / 32);
  if (column.bits === 32) {
    out.set(words);
    return;
  }
  // Nanoseconds since the epoch do not fit a double, so the origin comes off each half.
  const high = column.time ? Number(origin >> 32n) : 0;
  const low = column.time ? Number(origin & 0xffffffffn) : 0;
  for (let i = 0; i < out.length; i++) {
    out[i] = (words[2 * i + 1] - high) * 2 ** 32 + ((words[2 * i] >>> 0) - low);
  }
}

/** Loops that meet only one kind of array are several times quicker, so all work is done here. */
const SCRATCH = new Float64Array(4096);
const NEAR = new Float64Array(SCRATCH.length);

function decodePacked(body: Uint8Array, column: PackedColumn, out: Numbers, near?: Numbers): void {
  const { at, planes, least } = column;
  const values = column.values && Float64Array.from(column.values);
  const length = out.length;
  let sum = column.first;
  if (!planes && !near && sum === undefined) {
    out.fill(values ? values[least] : least);
    return;
  }
  for (let start = 0; start < length; start += SCRATCH.length) {
    const part = SCRATCH.subarray(0, length - start).fill(least);
    for (let plane = 0; plane < planes; plane++) {
      const from = at + plane * length + start;
      addPlane(part, body.subarray(from, from + part.length), 256 ** plane);
    }
    if (values) lookUp(part, values);
    if (near) addNear(part, near.subarray(start, start + part.length));
    if (sum !== undefined) sum = accumulate(part, sum);
    out.set(part, start);
  }
}

function addPlane(part: Float64Array, plane: Uint8Array, weight: number): void {
  for (let i = 0; i < plane.length; i++) part[i] += plane[i] * weight;
}

function lookUp(part: Float64Array, values: Float64Array): void {
  for (let i = 0; i < part.length; i++) part[i] = values[part[i] | 0];
}

function addNear(part: Float64Array, near: Numbers): void {
  NEAR.set(near);
  for (let i = 0; i < part.length; i++) part[i] += NEAR[i];
}

function accumulate(part: Float64Array, before: number): number {
  let sum = before;
  for (let i = 0; i < part.length; i++) {
    sum += part[i];
    part[i] = sum;
  }
  return sum;
}

/** One value without decoding its column. NaN is unknown; undefined means that it takes more. */
export function peek({ body }: Packet, column: EncodedColumn, length: number, row: number) {
  if (column.codec !== "packed" || column.near || column.first !== undefined) return undefined;
  if (column.valid !== undefined && !bit(body.subarray(column.valid), row)) return Number.NaN;
  let value = 0;
  for (let plane = column.planes - 1; plane >= 0; plane--) {
    value = value * 256 + body[column.at + plane * length + row];
  }
  return column.values ? column.values[value + column.least] : value + column.least;
}
