/** The kinds of memory in a trace, of which the chart shows one at a time. */

import type { Trace } from "./trace.ts";

type Owned = "baseline" | "allocator";

export interface Space {
  key: string;
  label: string;
  /** As `kindOf` gives it. */
  kind: string;
  process?: number;
  device?: number;
}

/** The memory that a pool's arrays are in, or "other". Unless described, it is the device's. */
function kindOf(trace: Trace, name: string | undefined): string {
  const pool = trace.rows.pools.findLast((row) => row.name === name);
  return pool?.holds_arrays === false ? "other" : (pool?.memory ?? "device");
}

/** A test for the rows of `baseline` or `allocator`. */
export function membership(trace: Trace, space: Space, name: Owned): (row: number) => boolean {
  const frame = trace.frame(name);
  const pools = frame.small("pool");
  const chosen = Uint8Array.from([undefined, ...frame.labels("pool")], (pool) =>
    Number(kindOf(trace, pool) === space.kind),
  );
  const { process, device } = space;
  if (process === undefined) return (row) => chosen[pools[row] + 1] === 1;
  const [processes, devices] = [frame.small("process"), frame.small("device")];
  return (row) =>
    chosen[pools[row] + 1] === 1 &&
    processes[row] === process &&
    (device === undefined || devices[row] === device);
}

export class Spaces {
  readonly #trace: Trace;
  readonly #scanned = { baseline: 0, allocator: 0 };
  readonly #parts = new Map<string, Space>();

  constructor(trace: Trace) {
    this.#trace = trace;
  }

  /** The one to show first comes first. */
  all(): Space[] {
    this.#scan("baseline");
    this.#scan("allocator");
    const labels = new Map([
      ["device", "GPU memory"],
      ["host", `${this.#trace.hostLibraries} memory`],
      ["pinned", "Pinned memory"],
      ["other", "Other libraries"],
    ]);
    const all = [...this.#parts.values()];
    return [...new Set([...labels.keys(), ...all.map((part) => part.kind)])].flatMap((kind) => {
      const parts = all.filter((part) => part.kind === kind);
      if (!parts.length) return [];
      const whole = { key: kind, label: labels.get(kind) ?? `Memory (${kind})`, kind };
      if (parts.length === 1) return [whole];
      parts.sort(
        (a, b) => (a.process ?? 0) - (b.process ?? 0) || (a.device ?? 0) - (b.device ?? 0),
      );
      const processes = new Set(parts.map((part) => part.process)).size;
      const label = ({ process, device = -1 }: Space) =>
        [
          processes > 1 && (this.#trace.named("processes", process)?.name ?? `process ${process}`),
          kind !== "device" && whole.label,
          device >= 0 ? `GPU ${device}` : kind === "device" && "unknown GPU",
        ]
          .filter(Boolean)
          .join(" · ");
      return [whole, ...parts.map((part) => ({ ...part, label: label(part) }))];
    });
  }

  #scan(name: Owned): void {
    const frame = this.#trace.frame(name);
    const pools = frame.small("pool");
    const [processes, devices] = [frame.small("process"), frame.small("device")];
    const seen = new Set<number>();
    let previous = -1;
    for (let row = this.#scanned[name]; row < frame.length; row++) {
      const owner = ((processes[row] + 1) * 1024 + devices[row] + 1) * 256 + pools[row] + 1;
      if (owner === previous) continue;
      previous = owner;
      if (seen.has(owner)) continue;
      seen.add(owner);
      const kind = kindOf(this.#trace, frame.text("pool", row));
      const device = kind === "host" || kind === "pinned" ? undefined : devices[row];
      const key = [kind, processes[row], device].join(" ");
      this.#parts.set(key, { key, label: kind, kind, process: processes[row], device });
    }
    this.#scanned[name] = frame.length;
  }
}
