/** Whether a trace has anything for a table or a map. */

import { Lifetimes } from "./blocks.ts";
import type { Memory } from "./model.ts";
import type { Trace } from "./trace.ts";

const WITH_LINES = ["samples", "launches", "copies", "syncs", "compiles"];
/** With less of the time in stacks, their frames are too narrow to see. */
const LEAST_IN_STACKS = 0.01;

function any(length: number, test: (row: number) => boolean): boolean {
  for (let row = 0; row < length; row++) if (test(row)) return true;
  return false;
}

export function hasLines(trace: Trace): boolean {
  const blocks = new Lifetimes(trace, "blocks");
  const placeOf = blocks.places();
  if (any(blocks.length, (piece) => placeOf(piece) >= 0)) return true;
  // A live view has allocations that are not yet among the blocks.
  const [allocator, paired] = [trace.frame("allocator"), trace.interpreted("allocator")];
  const ofAllocator = trace.places.column(allocator);
  if (any(allocator.length - paired, (row) => ofAllocator[paired + row] >= 0)) return true;
  return WITH_LINES.some((name) => {
    const frame = trace.frame(name);
    const places = trace.places.column(frame);
    return any(frame.length, (row) => places[row] >= 0);
  });
}

/** Without stacks, its graph would only repeat the bar of the account. */
export function hasTimeByStack(trace: Trace): boolean {
  if (!trace.headline) return false;
  const time = trace.frame("time");
  const [stacks, durations] = [time.small("stack_id"), time.wide("duration_ns")];
  let inStacks = 0;
  for (let row = 0; row < time.length; row++) if (stacks[row] >= 0) inStacks += durations[row] || 0;
  const { between_cells: _, ...parts } = trace.headline.parts;
  return inStacks >= LEAST_IN_STACKS * Object.values(parts).reduce((sum, ns) => sum + ns, 0);
}

function anyPiece(
  lifetimes: Lifetimes,
  memory: Memory | undefined,
  test: (piece: number) => boolean,
): boolean {
  if (!memory) return false;
  const belongs = lifetimes.membership(memory.space);
  return any(lifetimes.length, (piece) => belongs(piece) && test(piece));
}

export function hasBlocks(trace: Trace, memory: Memory | undefined): boolean {
  return anyPiece(new Lifetimes(trace, "blocks"), memory, () => Boolean(memory?.used.highest));
}

export function hasStackedBlocks(trace: Trace, memory: Memory | undefined): boolean {
  const blocks = new Lifetimes(trace, "blocks");
  return anyPiece(blocks, memory, (piece) => blocks.stackOf(piece) !== undefined);
}

/** A map of segments needs their blocks, or it would call them all free. */
export function hasAddresses(trace: Trace, memory: Memory | undefined): boolean {
  const [segments, blocks] = [new Lifetimes(trace, "segments"), new Lifetimes(trace, "blocks")];
  return [segments, blocks].every((pieces) =>
    anyPiece(pieces, memory, (piece) => pieces.addressOf(piece) !== undefined),
  );
}
