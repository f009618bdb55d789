/** Whether a trace has anything for a table or a map. */

import { Lifetimes } from "./blocks.ts";
import type { Memory } from "./model.ts";
import type { Trace } from "./trace.ts";

const WITH_LINES = ["allocator", "samples", "launches", "copies", "syncs", "compiles", "baseline"];

function any(length: number, test: (row: number) => boolean): boolean {
  for (let row = 0; row < length; row++) if (test(row)) return true;
  return false;
}

export function hasLines(trace: Trace): boolean {
  return WITH_LINES.some((name) => {
    const frame = trace.frame(name);
    const places = trace.places.column(frame);
    return any(frame.length, (row) => places[row] >= 0);
  });
}

/** Without stacks, its graph would only repeat the bar of the account. */
export function hasTimeByStack(trace: Trace): boolean {
  const time = trace.frame("time");
  const stacks = time.small("stack_id");
  return Boolean(trace.headline) && any(time.length, (row) => stacks[row] >= 0);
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
