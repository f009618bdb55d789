/** Each segment with the blocks in it, so that fragmentation can be seen. */

import { useMemo } from "preact/hooks";
import { Lifetimes } from "../data/blocks.ts";
import { type Layout, layOut } from "../data/layout.ts";
import type { Session } from "../session.ts";
import { address, bytes, count } from "../units.ts";
import type { MomentProps } from "./live-blocks.tsx";
import { holderColour, holderName, useFirst } from "./parts.tsx";

/** Segments are drawn to scale, but none narrower than this share of the largest. */
const NARROWEST = 0.12;
/** A block that is this share of the largest segment has room for the name of its line. */
const NAMED = 0.1;
const MOST_BOXES = 600;

export function AddressMap({ session, memory, rows, blocks }: MomentProps) {
  const layouts = useMemo(
    () => layOut(new Lifetimes(session.trace, "segments").liveAfter(rows, memory.space), blocks),
    [blocks],
  );
  const [shown, more] = useFirst(layouts, 12);
  if (!layouts.length) return <p class="empty">No segment's address is known at this moment.</p>;
  const sum = (size: (layout: Layout) => number) =>
    layouts.reduce((total, one) => total + size(one), 0);
  const free = sum((layout) => layout.free);
  const largestGap = layouts.reduce((most, layout) => Math.max(most, layout.largestGap), 0);
  return (
    <>
      <p>
        {bytes(sum((layout) => layout.segment.bytes))} in {count(layouts.length, "segment")}, of
        which {bytes(free)} is free (hatched). The largest free piece is {bytes(largestGap)}.
      </p>
      <div class="segments">
        {shown.map((layout, index) => (
          <Segment
            key={index}
            session={session}
            layout={layout}
            largest={layouts[0].segment.bytes}
          />
        ))}
      </div>
      {more}
    </>
  );
}

function Segment({
  session,
  layout,
  largest,
}: {
  session: Session;
  layout: Layout;
  largest: number;
}) {
  const { segment, blocks, free, largestGap } = layout;
  const start = segment.addr ?? 0;
  const share = (size: number) => `${(100 * size) / segment.bytes}%`;
  // Blocks that would be drawn over one another are left to the first of them.
  let reached = -1;
  const boxes = blocks.filter(({ addr = 0, bytes: size }) => {
    const end = Math.ceil(((addr - start + size) / segment.bytes) * MOST_BOXES);
    const seen = end <= reached;
    reached = Math.max(reached, end);
    return !seen;
  });
  return (
    <div class="segment">
      <span title={address(start)}>{bytes(segment.bytes)}</span>
      <div>
        <div
          class="hatched"
          style={{ width: `${100 * Math.max(segment.bytes / largest, NARROWEST)}%` }}
        >
          {boxes.map(({ addr = 0, bytes: size, place }) => (
            <i
              key={addr}
              title={`${bytes(size)} at ${address(addr)}\n${holderName(session, place)}`}
              style={{
                left: share(addr - start),
                width: share(size),
                background: holderColour(session, place),
              }}
            >
              {size / largest >= NAMED && holderName(session, place)}
            </i>
          ))}
        </div>
      </div>
      <span class="muted">
        {!blocks.length ? "all free" : free ? `${bytes(free)} free` : "full"}
        {largestGap < free && `, at most ${bytes(largestGap)} together`}
      </span>
    </div>
  );
}
