/** Draws a tree of Python frames, callers on top, each as wide as its amount. */

import { useState } from "preact/hooks";
import { entry } from "../data/arrays.ts";
import type { Place, StackFrame } from "../data/places.ts";
import type { Session } from "../session.ts";
import { percent } from "../units.ts";
import { SourceLine } from "./parts.tsx";

export interface Step {
  label: string;
  place?: Place;
  colour?: string;
}

export interface Node extends Step {
  amount: number;
  children: Map<string, Node>;
}

const NARROWEST = 0.002;

export function rootNode(): Node {
  return { label: "all", amount: 0, children: new Map() };
}

export function frameLabel(frame: StackFrame): string {
  return frame.function === "<module>" ? frame.label : `${frame.function} · ${frame.label}`;
}

export function addPath(root: Node, path: Step[], amount: number): void {
  let node = root;
  root.amount += amount;
  for (const step of path) {
    const key = `${step.label} ${step.place?.file}`;
    node = entry(node.children, key, () => ({ ...step, amount: 0, children: new Map() }));
    node.amount += amount;
  }
}

interface Props {
  session: Session;
  root: Node;
  format(amount: number): string;
}

export function Flames({ session, root, format }: Props) {
  const [focus, setFocus] = useState<{ root: Node; node: Node }>();
  const top = focus?.root === root ? focus.node : root;
  if (!root.amount) return null;

  const draw = (node: Node, whole: number) => (
    <div
      key={node.label + node.place?.file}
      class="flame"
      style={{ width: `${(100 * node.amount) / whole}%` }}
    >
      <button
        type="button"
        class={`${node.colour ? "coloured" : ""} ${session.search?.matchesPlace(node.place) ? "found" : ""}`}
        style={{ background: node.colour }}
        title={[
          node.label,
          node.place?.source,
          `${format(node.amount)} (${percent(node.amount / root.amount)})`,
        ]
          .filter(Boolean)
          .join("\n")}
        onClick={() => setFocus(node === top ? undefined : { root, node })}
      >
        <span>
          <b>{format(node.amount)}</b> {node.label}
        </span>
      </button>
      <div>
        {[...node.children.values()]
          .filter((child) => child.amount >= top.amount * NARROWEST)
          .sort((a, b) => b.amount - a.amount || a.label.localeCompare(b.label))
          .map((child) => draw(child, node.amount))}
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
      <div class="flames">{draw(top, top.amount)}</div>
    </>
  );
}
