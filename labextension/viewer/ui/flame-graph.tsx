/** Live blocks by the stack that allocated them. */

import { useMemo } from "preact/hooks";
import { entry } from "../data/arrays.ts";
import type { Block } from "../data/blocks.ts";
import type { Session } from "../session.ts";
import { bytes } from "../units.ts";
import { addPath, Flames, frameLabel, type Node, rootNode, type Step } from "./flames.tsx";
import type { MomentProps } from "./live-blocks.tsx";
import { holderColour, holderName } from "./parts.tsx";

function grow(session: Session, blocks: Block[]): Node {
  const stacks = new Map<string, { block: Block; bytes: number }>();
  for (const block of blocks) {
    entry(stacks, `${block.stack} ${block.place}`, () => ({ block, bytes: 0 })).bytes +=
      block.bytes;
  }
  const root = rootNode();
  for (const { block, bytes: size } of stacks.values()) {
    const frames = session.trace.places.stack(block.stack);
    const site = frames.findLastIndex((frame) => frame.user);
    const colour = holderColour(session, block.place);
    const path: Step[] = frames.map((frame, depth) => ({
      label: frameLabel(frame),
      place: frame,
      colour: depth === site ? colour : frame.user ? session.palette.range : undefined,
    }));
    if (!path.length) path.push({ label: holderName(session, block.place), colour });
    addPath(root, path, size);
  }
  return root;
}

export function FlameGraph({ session, blocks }: MomentProps) {
  const root = useMemo(() => grow(session, blocks), [blocks, session.palette]);
  return <Flames session={session} root={root} format={bytes} />;
}
