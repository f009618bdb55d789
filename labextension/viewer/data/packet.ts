/** Reads what cudaviz/views/packing.py writes. */

import type { Info, Rows, Summary } from "./rows.ts";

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
  /** Set if the planes hold differences from the row before. */
  first?: number;
  /** Set if they hold differences from another column. */
  near?: string;
  /** Set if they hold indices into these. */
  values?: number[];
}

export type EncodedColumn = PlainColumn | PackedColumn;
export type Numbers = Float64Array | Int32Array;

export interface EncodedFrame {
  length: number;
  columns: Partial<Record<string, EncodedColumn>>;
}

export interface Packet {
  origin: bigint;
  info: Info;
  /** Only a whole trace has one. A batch of new rows has none. */
  summary?: Summary;
  rows: Partial<Rows>;
  frames: Record<string, EncodedFrame>;
  body: Uint8Array;
}

export async function readPacket(bytes: Uint8Array<ArrayBuffer>): Promise<Packet> {
  const sizes = new DataView(bytes.buffer, bytes.byteOffset, 8);
  const headerSize = sizes.getUint32(0, true);
  const inflated = await inflate(bytes.subarray(8), headerSize + sizes.getUint32(4, true));
  const header = JSON.parse(new TextDecoder().decode(inflated.subarray(0, headerSize)));
  return { ...header, origin: BigInt(header.origin_ns), body: inflated.subarray(headerSize) };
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
  for (let i = 0; i < out.length; i++) if (!bit(valid, i + skip)) out[i] = missing;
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

function decodePacked(body: Uint8Array, column: PackedColumn, out: Numbers, near?: Numbers): void {
  const { planes, least, first, values } = column;
  const length = out.length;
  out.fill(least);
  for (let plane = 0; plane < planes; plane++) {
    const start = column.at + plane * length;
    addPlane(out, body.subarray(start, start + length), 256 ** plane);
  }
  if (values) for (let i = 0; i < length; i++) out[i] = values[out[i]];
  if (near) for (let i = 0; i < length; i++) out[i] += near[i];
  if (first !== undefined) {
    out[0] += first;
    for (let i = 1; i < length; i++) out[i] += out[i - 1];
  }
}

function addPlane(out: Numbers, plane: Uint8Array, weight: number): void {
  for (let i = 0; i < plane.length; i++) out[i] += plane[i] * weight;
}
