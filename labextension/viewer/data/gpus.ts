/** Which GPU a process's device is. Python decides, and live batches may bring others since. */

import type { Gpu, Owner } from "./rows.ts";
import type { Trace } from "./trace.ts";

export function ownerOf({ process, device }: { process?: number; device?: number }): Owner {
  return [Math.max(process ?? 0, 0), device ?? -1];
}

export function owns(owners: readonly Owner[], [process, device]: Owner): boolean {
  return owners.some((owner) => owner[0] === process && owner[1] === device);
}

/** Python's GPUs, and after them those that only `owners` tell of. */
export function gpusOf(trace: Trace, owners: Owner[]): Gpu[] {
  const gpus = trace.gpus.map((gpu) => ({ ...gpu, owners: [...gpu.owners] }));
  const card = ([process, device]: Owner) => {
    const row = trace.named("processes", process);
    return row?.gpus?.[device] ?? `${row?.host} ${device}`;
  };
  // A row that names no device is of its process's only one.
  for (const owner of owners.toSorted((a, b) => Number(a[1] < 0) - Number(b[1] < 0))) {
    if (gpus.some((gpu) => owns(gpu.owners, owner))) continue;
    const [process, device] = owner;
    const fits = (other: Owner) =>
      device < 0 ? other[0] === process : card(other) === card(owner);
    const fitting = gpus.filter((gpu) => gpu.owners.some(fits));
    if (fitting.length === 1) {
      fitting[0].owners.push(owner);
      continue;
    }
    let name = device < 0 ? "an unknown GPU" : `GPU ${device}`;
    if (gpus.some((gpu) => gpu.name === name)) name += ` of ${processName(trace, process)}`;
    gpus.push({ name, owners: [owner], figures: null });
  }
  return gpus;
}

/** Of the GPU that a row is about, if the trace has several. */
export function gpuName(
  { gpus }: Trace,
  row: { process?: number; device?: number },
): string | undefined {
  return gpus.length > 1 ? gpus.find(({ owners }) => owns(owners, ownerOf(row)))?.name : undefined;
}

export function processName(trace: Trace, process: number): string {
  return trace.named("processes", process)?.name ?? `process ${process}`;
}
