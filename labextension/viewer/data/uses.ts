/** Which launch, copy or graph was given which block. */

import { entry } from "./arrays.ts";
import type { Item, Trace } from "./trace.ts";

const FRAME_OF_KIND: Partial<Record<string, string>> = {
  launch: "launches",
  copy: "copies",
  graph: "graph_launches",
};

export interface Use {
  /** A row of `blocks`. */
  block: number;
  kind: string;
  /** Unless it only handed out the address, or was dropped. */
  call?: Item;
  argument?: number;
  time?: number;
  stack?: number;
}

function useAt(trace: Trace, index: number): Use {
  const uses = trace.frame("uses");
  const [kind, row] = [uses.text("kind", index) ?? "", uses.small("row")[index]];
  const frame = FRAME_OF_KIND[kind];
  return {
    block: uses.small("block")[index],
    kind,
    call: frame && row >= 0 ? { frame, row } : undefined,
    argument: uses.value("argument", index),
    time: uses.value("time_ns", index),
    stack: uses.value("stack_id", index),
  };
}

export function operandsOf(trace: Trace, { frame, row }: Item): Use[] {
  const uses = trace.frame("uses");
  const [rows, found] = [uses.small("row"), [] as Use[]];
  for (let index = 0; index < uses.length; index++) {
    if (rows[index] !== row) continue;
    const use = useAt(trace, index);
    if (use.call?.frame === frame) found.push(use);
  }
  return found;
}

/** The last use from each stack, and how many calls that made. The latest comes first. */
export function usesOf(trace: Trace, block: number): (Use & { calls: number })[] {
  const uses = trace.frame("uses");
  const [blocks, stacks, times] = [
    uses.small("block"),
    uses.small("stack_id"),
    uses.wide("time_ns"),
  ];
  const byStack = new Map<number, { index: number; calls: number }>();
  for (let index = 0; index < uses.length; index++) {
    if (blocks[index] !== block) continue;
    const seen = entry(byStack, stacks[index], () => ({ index, calls: 1 }));
    if (times[seen.index] !== times[index]) seen.calls++;
    seen.index = index;
  }
  const latestFirst = [...byStack.values()].sort((a, b) => b.index - a.index);
  return latestFirst.map(({ index, calls }) => ({ ...useAt(trace, index), calls }));
}

/** For each block, the stack of its last use. */
export function lastUses(trace: Trace, wanted: Set<number>): Map<number, number> {
  const uses = trace.frame("uses");
  const [blocks, stacks] = [uses.small("block"), uses.small("stack_id")];
  const last = new Map<number, number>();
  for (let index = 0; index < uses.length; index++) {
    if (wanted.has(blocks[index])) last.set(blocks[index], stacks[index]);
  }
  return last;
}
