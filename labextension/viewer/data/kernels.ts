/** What Python says of the inside of kernels. See cudaviz/views/viewer/kernel_rows.py. */

export interface KernelFigures {
  kernel: string;
  occupancy?: number;
  occupancy_limit?: string;
  multiprocessors_used?: number;
  /** The card's. Unknown if the trace's cards differ. */
  multiprocessors?: number;
  local_bytes?: number;
  bytes_per_s?: number;
  bandwidth_share?: number;
}

export interface ListedLine {
  /** Null for all the code that is in no text of the user's. */
  number: number | null;
  source: string | null;
  share: number;
  stall: string | null;
}

/** One kernel's own source, with where its time went. */
export interface Listing {
  kernel: string;
  gpu_ns: number | null;
  samples: number;
  /** Whether the samples are too few to rely on. */
  is_rough: boolean;
  parts: { name: string; lines: ListedLine[] }[];
  elsewhere: ListedLine | null;
}

export interface Stretch {
  lines: ListedLine[];
  folded: boolean;
}

/** Lines that stay in sight on each side of a sampled one. */
const CONTEXT = 3;
const SHORTEST_FOLD = 4;

/** Lines in their order, with long stretches that were never sampled marked as folded. */
export function stretches(lines: ListedLine[]): Stretch[] {
  const runs: Stretch[] = [];
  for (const [at, line] of lines.entries()) {
    const near = lines.slice(Math.max(at - CONTEXT, 0), at + CONTEXT + 1);
    const folded = !near.some(({ share }) => share > 0);
    if (runs.at(-1)?.folded !== folded) runs.push({ lines: [], folded });
    runs.at(-1)?.lines.push(line);
  }
  return runs.map((run) => ({ ...run, folded: run.folded && run.lines.length >= SHORTEST_FOLD }));
}
