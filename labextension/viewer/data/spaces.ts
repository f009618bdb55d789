/** The kinds of memory in a trace, and its GPUs, of which the chart shows one at a time. */

import { entry } from "./arrays.ts";
import { gpusOf, ownerOf, owns, processName } from "./gpus.ts";
import type { Gpu, Owner } from "./rows.ts";
import type { Trace } from "./trace.ts";

type Owned = "baseline" | "allocator";

export interface Space {
  key: string;
  label: string;
  /** As `kindOf` gives it. */
  kind: string;
  /** Without them, it has the rows of all. */
  owners?: Owner[];
  /** Set if it is all of one GPU's memory of its kind. */
  gpu?: Gpu;
  /** Those that have rows in memory of its kind. A live batch may add to them. */
  libraries: ReadonlySet<string>;
  /** Narrows it to the pools of one library. */
  library?: string;
}

const ON_A_GPU = ["device", "other"];

/** The memory that a pool's arrays are in, or "other". Unless described, it is the device's. */
export function kindOf(trace: Trace, name: string | undefined): string {
  const pool = trace.rows.pools.findLast((row) => row.name === name);
  return pool?.holds_arrays === false ? "other" : (pool?.memory ?? "device");
}

/** A pool that names no library stands for its own. It is empty for rows that name no pool. */
export function libraryOf(trace: Trace, name: string | undefined): string {
  return (name && trace.rows.pools.findLast((row) => row.name === name)?.library) ?? name ?? "";
}

/** A test for the rows of `baseline` or `allocator`. */
export function membership(trace: Trace, space: Space, name: Owned): (row: number) => boolean {
  const frame = trace.frame(name);
  const pools = frame.small("pool");
  const { kind, owners, library } = space;
  const chosen = Uint8Array.from([undefined, ...frame.labels("pool")], (pool) =>
    Number(
      kindOf(trace, pool) === kind && (library === undefined || libraryOf(trace, pool) === library),
    ),
  );
  if (!owners) return (row) => chosen[pools[row] + 1] === 1;
  const [processes, devices] = [frame.small("process"), frame.small("device")];
  const wanted = new Set(owners.map(([process, device]) => numbered(process, device)));
  const hasDevices = ON_A_GPU.includes(kind);
  return (row) =>
    chosen[pools[row] + 1] === 1 &&
    wanted.has(numbered(processes[row], hasDevices ? devices[row] : -1));
}

function numbered(process: number, device: number): number {
  return Math.max(process, 0) * 1024 + device + 1;
}

export class Spaces {
  readonly #trace: Trace;
  readonly #scanned = { baseline: 0, allocator: 0 };
  /** By kind. Memory that is on no GPU has the device -1. */
  readonly #owners = new Map<string, Owner[]>();
  readonly #libraries = new Map<string, Set<string>>();
  #all?: { version: number; spaces: Space[] };

  constructor(trace: Trace) {
    this.#trace = trace;
  }

  /** The kind to show first comes first. No space adds up several GPUs. */
  all(): Space[] {
    const { version } = this.#trace;
    if (this.#all?.version !== version) this.#all = { version, spaces: this.#list() };
    return this.#all.spaces;
  }

  #list(): Space[] {
    this.#scan("baseline");
    this.#scan("allocator");
    const labels = new Map([
      ["device", "GPU memory"],
      ["host", `${this.#trace.hostLibraries} memory`],
      ["pinned", "Pinned memory"],
      ["other", "Other libraries"],
    ]);
    const gpus = gpusOf(
      this.#trace,
      ON_A_GPU.flatMap((kind) => this.#owners.get(kind) ?? []),
    );
    return [...new Set([...labels.keys(), ...this.#owners.keys()])].flatMap((kind) => {
      const owners = this.#owners.get(kind);
      if (!owners) return [];
      const libraries = entry(this.#libraries, kind, () => new Set());
      const whole = { key: kind, label: labels.get(kind) ?? `Memory (${kind})`, kind, libraries };
      if (!ON_A_GPU.includes(kind)) return this.#withProcesses(whole, owners, whole.label);
      const prefix = kind === "device" ? "" : `${whole.label} · `;
      return gpus.flatMap((gpu) => {
        const own = owners.filter((owner) => owns(gpu.owners, owner));
        const label = prefix + gpu.name;
        const named = gpus.length > 1 && { key: `${kind} ${gpu.name}`, label, owners: own };
        return own.length ? this.#withProcesses({ ...whole, ...named, gpu }, own, label) : [];
      });
    });
  }

  /** A space, and if several processes share it, the part of each. */
  #withProcesses(whole: Space, owners: Owner[], label: string): Space[] {
    const processes = [...new Set(owners.map(([process]) => process))].sort((a, b) => a - b);
    const parts = processes.map((process) => ({
      key: `${whole.key} ${process}`,
      label: `${processName(this.#trace, process)} · ${label}`,
      kind: whole.kind,
      libraries: whole.libraries,
      owners: owners.filter((owner) => owner[0] === process),
    }));
    return parts.length > 1 ? [whole, ...parts] : [whole];
  }

  #scan(name: Owned): void {
    const frame = this.#trace.frame(name);
    const pools = frame.small("pool");
    const [processes, devices] = [frame.small("process"), frame.small("device")];
    const seen = new Set<number>();
    let previous = -1;
    for (let row = this.#scanned[name]; row < frame.length; row++) {
      const code = numbered(processes[row], devices[row]) * 256 + pools[row] + 1;
      if (code === previous) continue;
      previous = code;
      if (seen.has(code)) continue;
      seen.add(code);
      const pool = frame.text("pool", row);
      const kind = kindOf(this.#trace, pool);
      entry(this.#libraries, kind, () => new Set()).add(libraryOf(this.#trace, pool));
      const device = ON_A_GPU.includes(kind) ? devices[row] : -1;
      const [owner, known] = [ownerOf({ process: processes[row], device }), this.#owners.get(kind)];
      if (!owns(known ?? [], owner)) this.#owners.set(kind, [...(known ?? []), owner]);
    }
    this.#scanned[name] = frame.length;
  }
}
