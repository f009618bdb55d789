/** The kinds of memory in a trace, of which the chart shows one at a time. */

import type { Frame } from "./frame.ts";
import type { Trace } from "./trace.ts";

export interface Space {
  key: string;
  label: string;
  /** Without one, every allocator of device arrays. */
  pool?: string;
  process?: number;
  device?: number;
}

const OTHER_POOLS = new Map([
  ["numpy", "NumPy memory"],
  ["pinned", "Pinned memory"],
  ["driver", "Other libraries"],
]);

/** A test for the rows of `baseline` or `allocator`. */
export function membership(space: Space, frame: Frame): (row: number) => boolean {
  const pools = frame.small("pool");
  const chosen = Uint8Array.from([undefined, ...frame.labels("pool")], (pool) =>
    Number(space.pool ? pool === space.pool : !OTHER_POOLS.has(pool ?? "")),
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
    return [undefined, ...OTHER_POOLS.keys()].flatMap((pool) => {
      const parts = [...this.#parts.values()].filter((part) => part.pool === pool);
      if (!parts.length) return [];
      const whole = {
        key: pool ?? "gpu",
        label: OTHER_POOLS.get(pool ?? "") ?? "GPU memory",
        pool,
      };
      if (parts.length === 1) return [whole];
      parts.sort(
        (a, b) => (a.process ?? 0) - (b.process ?? 0) || (a.device ?? 0) - (b.device ?? 0),
      );
      const processes = new Set(parts.map((part) => part.process)).size;
      const label = ({ process, device = -1 }: Space) =>
        [
          processes > 1 && (this.#trace.named("processes", process)?.name ?? `process ${process}`),
          pool && whole.label,
          device >= 0 ? `GPU ${device}` : !pool && "unknown GPU",
        ]
          .filter(Boolean)
          .join(" · ");
      return [whole, ...parts.map((part) => ({ ...part, label: label(part) }))];
    });
  }

  #scan(name: "baseline" | "allocator"): void {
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
      const label = frame.text("pool", row) ?? "";
      const pool = OTHER_POOLS.has(label) ? label : undefined;
      const device = pool && pool !== "driver" ? undefined : devices[row];
      const key = [pool, processes[row], device].join(" ");
      this.#parts.set(key, { key, label, pool, process: processes[row], device });
    }
    this.#scanned[name] = frame.length;
  }
}
