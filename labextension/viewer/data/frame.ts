/** A long frame. Each column is decoded when it is first read. */

import { entry, holding, type Ids, type Numbers, withRoom } from "./arrays.ts";
import { decodeColumn, type EncodedFrame, type Packet, peek } from "./column-codec.ts";

interface Piece extends EncodedFrame {
  packet: Packet;
  start: number;
}

interface Column<T extends Numbers> {
  values: T;
  piecesRead: number;
}

export class Frame<Name extends string = string> {
  length = 0;
  readonly #pieces: Piece[] = [];
  readonly #filled = new Set<string>();
  readonly #wide = new Map<string, Column<Float64Array>>();
  readonly #small = new Map<string, Column<Ids>>();
  readonly #labels = new Map<string, { texts: string[]; codes: Map<string, number> }>();

  append(packet: Packet, frame: EncodedFrame): void {
    this.#pieces.push({ ...frame, packet, start: this.length });
    this.length += frame.length;
    for (const name in frame.columns) this.#filled.add(name);
  }

  /** Whether any row has a value in the column. */
  has(name: Name): boolean {
    return this.#filled.has(name);
  }

  /** Times, sizes and addresses, with NaN for unknown. May be longer than the frame. */
  wide(name: Name): Float64Array {
    const column = entry(this.#wide, name, () => ({ values: new Float64Array(), piecesRead: 0 }));
    return this.#read(name, column, Number.NaN);
  }

  /** Ids and label codes, with -1 for unknown. May be longer than the frame. */
  small(name: Name): Ids {
    const column = entry(this.#small, name, () => ({ values: new Int8Array(), piecesRead: 0 }));
    let labels = this.#labels.get(name)?.texts.length ?? 0;
    for (let piece = column.piecesRead; piece < this.#pieces.length; piece++) {
      const encoded = this.#pieces[piece].columns[name];
      const bound = encoded?.codec === "packed" ? encoded.bound : Number.POSITIVE_INFINITY;
      // A piece's labels may all be new, and are numbered after the earlier ones.
      labels += encoded?.labels?.length ?? 0;
      if (encoded) column.values = holding(column.values, Math.max(bound, labels));
    }
    return this.#read(name, column, -1);
  }

  /** The text of each code in a label column. */
  labels(name: Name): string[] {
    this.small(name);
    return this.#labels.get(name)?.texts ?? [];
  }

  text(name: Name, row: number): string | undefined {
    return this.has(name) ? this.labels(name)[this.small(name)[row]] : undefined;
  }

  value(name: Name, row: number): number | undefined {
    if (!this.has(name) || row < 0 || row >= this.length) return undefined;
    const { packet, columns, length } = this.#pieces[0];
    const encoded = row < length ? columns[name] : undefined;
    const value = (encoded && peek(packet, encoded, length, row)) ?? this.wide(name)[row];
    return Number.isNaN(value) ? undefined : value;
  }

  #read<T extends Numbers>(name: string, column: Column<T>, missing: number): T {
    column.values = withRoom(column.values, this.length);
    for (; column.piecesRead < this.#pieces.length; column.piecesRead++) {
      const { packet, columns, start, length } = this.#pieces[column.piecesRead];
      const out = column.values.subarray(start, start + length);
      const encoded = columns[name];
      if (!encoded) {
        out.fill(missing);
        continue;
      }
      const near = encoded.codec === "packed" ? (encoded.near as Name) : undefined;
      const base = near && (out instanceof Float64Array ? this.wide(near) : this.small(near));
      decodeColumn(packet, encoded, out, base ? base.subarray(start) : undefined);
      if (encoded.labels) this.#recode(name, encoded.labels, out);
    }
    return column.values;
  }

  /** Each packet numbers its labels in its own way. */
  #recode(name: string, labels: string[], out: Numbers): void {
    const { texts, codes } = entry(this.#labels, name, () => ({ texts: [], codes: new Map() }));
    const recoded = labels.map((label) => entry(codes, label, () => texts.push(label) - 1));
    if (recoded.every((code, index) => code === index)) return;
    for (let i = 0; i < out.length; i++) if (out[i] >= 0) out[i] = recoded[out[i]];
  }
}
