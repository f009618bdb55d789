/** Packets made by hand, for tests of what lies above the decoder. */

import { deflateSync } from "node:zlib";
import type { EncodedColumn, EncodedFrame, Packet } from "../viewer/data/column-codec.ts";
import type { Rows, Summary } from "../viewer/data/rows.ts";

export type Frames = Record<string, Record<string, number[] | string[]>>;

/** A batch, or a whole trace if there are `rows`. */
export function packet(given: Frames, rows?: Partial<Rows>): Packet {
  const words: number[] = [];
  const frames: Record<string, EncodedFrame> = {};
  for (const [frame, table] of Object.entries(given)) {
    const columns: Record<string, EncodedColumn> = {};
    for (const [name, values] of Object.entries(table)) {
      const at = 4 * words.length;
      const labels = typeof values[0] === "string" ? [...new Set(values as string[])] : undefined;
      for (const value of values) words.push(labels?.indexOf(value as string) ?? Number(value));
      columns[name] = { codec: "plain", bits: 32, skip: 0, time: false, at, labels };
      frames[frame] = { length: values.length, columns };
    }
  }
  const info = { source: "cupy", title: null, lacks: {}, caveats: [] };
  return {
    origin: 0n,
    info: { ...info, dropped_events: 0, devices: [], versions: {} },
    summary: rows && ({} as Summary),
    rows: rows ?? {},
    frames,
    body: new Uint8Array(Int32Array.from(words).buffer),
  };
}

export function encoded({ body, origin, ...header }: Packet): Uint8Array<ArrayBuffer> {
  const text = Buffer.from(JSON.stringify({ ...header, origin_ns: String(origin) }));
  const sizes = new Uint8Array(Uint32Array.of(text.length, text.length, body.length).buffer);
  return new Uint8Array(Buffer.concat([sizes, text, deflateSync(body)]));
}

/** The same numbers in [0, 1) on every run. */
export function seeded(seed: number): () => number {
  let state = seed;
  return () => {
    state = (state * 48271) % 2147483647;
    return state / 2147483647;
  };
}
