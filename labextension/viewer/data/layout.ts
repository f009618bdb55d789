/** Which blocks lie in which segment. */

import { countWhile } from "./arrays.ts";
import type { Block } from "./blocks.ts";

export interface Layout {
  segment: Block;
  /** In order of address. */
  blocks: Block[];
  free: number;
  largestGap: number;
}

function byAddress(a: Block, b: Block): number {
  return a.process - b.process || a.device - b.device || (a.addr ?? 0) - (b.addr ?? 0);
}

/** The segments whose addresses are known, largest first. */
export function layOut(segments: Block[], blocks: Block[]): Layout[] {
  const addressed = (block: Block) => block.addr !== undefined;
  const ordered = blocks.filter(addressed).sort(byAddress);
  const before = (limit: Block) =>
    countWhile(ordered.length, (i) => byAddress(ordered[i], limit) < 0);
  const layouts = joined(segments.filter(addressed).sort(byAddress), ordered).map((segment) => {
    const start = segment.addr ?? 0;
    const end = start + segment.bytes;
    const inside = ordered.slice(before(segment), before({ ...segment, addr: end }));
    const layout = { segment, blocks: inside, free: 0, largestGap: 0 };
    let reached = start;
    for (const { addr = 0, bytes } of [...inside, { addr: end, bytes: 0 }]) {
      const gap = Math.max(addr - reached, 0);
      layout.free += gap;
      layout.largestGap = Math.max(layout.largestGap, gap);
      reached = Math.max(reached, addr + bytes);
    }
    return layout;
  });
  return layouts.sort((a, b) => b.segment.bytes - a.segment.bytes);
}

/** An expandable segment is mapped in parts. A block that lies across two shows that they are one. */
function joined(segments: Block[], blocks: Block[]): Block[] {
  const whole: Block[] = [];
  for (const segment of segments) {
    const last = whole.at(-1);
    const block = blocks[countWhile(blocks.length, (i) => byAddress(blocks[i], segment) < 0) - 1];
    const reaches = (other: Block, beyond: number) =>
      other.process === segment.process &&
      other.device === segment.device &&
      (other.addr ?? 0) + other.bytes >= (segment.addr ?? 0) + beyond;
    if (last && block && reaches(last, 0) && reaches(block, 1)) last.bytes += segment.bytes;
    else whole.push({ ...segment });
  }
  return whole;
}
