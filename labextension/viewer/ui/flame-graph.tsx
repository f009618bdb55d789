/** Live blocks by the stack that allocated them, callers on top. */

import { useMemo, useState } from "preact/hooks";
import { entry } from "../data/arrays.ts";
import type { Block } from "../data/blocks.ts";
import type { Place } from "../data/places.ts";
import type { Session } from "../session.ts";
import { bytes, percent } from "../units.ts";
import type { MomentProps } from "./live-blocks.tsx";
import { holderColour, holderName, SourceLine } from "./parts.tsx";

interface Node {
  label: string;
  place?: Place;
  colour?: string;
  bytes: number;
  children: Map<string, Node>;
}

const NARROWEST = 0.002;

function grow(session: Session, blocks: Block[]): Node {
  const stacks = new Map<string, { block: Block; bytes: number }>();
  for (const block of blocks) {
    entry(stacks, `${block.stack} ${block.place}`, () => ({ block, bytes: 0 })).bytes +=
      block.bytes;
  }
  const root: Node = { label: "all", bytes: 0, children: new Map() };
  for (const { block, bytes: size } of stacks.values()) {
    const frames = session.trace.places.stack(block.stack);
    const site = frames.findLastIndex((frame) => frame.user);
    const colour = holderColour(session, block.place);
    const path: Omit<Node, "bytes" | "children">[] = frames.map((frame, depth) => ({
      label: frame.function === "<module>" ? frame.label : `${frame.function} · ${frame.label}`,
      place: frame,
      colour: depth === site ? colour : frame.user ? session.palette.range : undefined,
    }));
    if (!path.length) path.push({ label: holderName(session, block.place), colour });
    let node = root;
    root.bytes += size;
    for (const step of path) {
      const key = `${step.label} ${step.place?.file}`;
      node = entry(node.children, key, () => ({ ...step, bytes: 0, children: new Map() }));
      node.bytes += size;
    }
  }
  return root;
}

export function FlameGraph({ session, blocks }: MomentProps) {
  const root = useMemo(() => grow(session, blocks), [blocks, session.palette]);
  const [focus, setFocus] = useState<{ root: Node; node: Node }>();
  const top = focus?.root === root ? focus.node : root;
  if (!root.bytes) return null;

  const draw = (node: Node, parentBytes: number) => (
    <div
      key={node.label + node.place?.file}
      class="flame"
      style={{ width: `${(100 * node.bytes) / parentBytes}%` }}
    >
      <button
        type="button"
        class={`${node.colour ? "coloured" : ""} ${session.search?.matchesPlace(node.place) ? "found" : ""}`}
        style={{ background: node.colour }}
        title={[
          node.label,
          node.place?.source,
          `${bytes(node.bytes)} (${percent(node.bytes / root.bytes)})`,
        ]
          .filter(Boolean)
          .join("\n")}
        onClick={() => setFocus(node === top ? undefined : { root, node })}
      >
        <span>
          <b>{bytes(node.bytes)}</b> {node.label}
        </span>
      </button>
      <div>
        {[...node.children.values()]
          .filter((child) => child.bytes >= top.bytes * NARROWEST)
          .sort((a, b) => b.bytes - a.bytes)
          .map((child) => draw(child, node.bytes))}
      </div>
    </div>
  );
  return (
    <>
      {top !== root && (
        <div class="card-head">
          <SourceLine session={session} place={top.place} />
          <button type="button" onClick={() => setFocus(undefined)}>
            Back to all
          </button>
        </div>
      )}
      <div class="flames">{draw(top, top.bytes)}</div>
    </>
  );
}
