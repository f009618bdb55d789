/** A flame graph of time, for the selection or for everything. */

import { useMemo, useState } from "preact/hooks";
import { type Measure, timeByStack } from "../data/time.ts";
import type { Session } from "../session.ts";
import { duration, words } from "../units.ts";
import { partColour } from "./account.tsx";
import { addPath, Flames, frameLabel, type Node, rootNode, type Step } from "./flames.tsx";
import { Scope } from "./totals.tsx";

const MEASURES: [Measure, string][] = [
  ["duration_ns", "The run, each moment once"],
  ["host_ns", "The host's threads, added up"],
];

function grow(session: Session, measure: Measure): Node {
  const { trace, palette, state } = session;
  const root = rootNode();
  // The largest first, as a frame keeps the colour of the first part that reaches it.
  const totals = timeByStack(trace, measure, state.selection).sort((a, b) => b.ns - a.ns);
  for (const { stack, part, ns } of totals) {
    if (part === "between_cells") continue;
    const frames = trace.places.stack(stack);
    const site = frames.findLastIndex((frame) => frame.user);
    const colour = partColour(palette, part);
    const path: Step[] = frames.map((frame, depth) => ({
      label: frameLabel(frame),
      place: frame,
      colour: frame.user ? palette.range : undefined,
      ...(depth === site && { colour }),
    }));
    if (part !== "host" || !path.length) {
      path.push({ label: words(part), colour: part === "unknown" ? undefined : colour });
    }
    addPath(root, path, ns);
  }
  return root;
}

export function TimeGraph({ session }: { session: Session }) {
  const [measure, setMeasure] = useState<Measure>("duration_ns");
  const { selection } = session.state;
  const root = useMemo(
    () => grow(session, measure),
    [session.revision, session.palette, selection, measure],
  );
  return (
    <>
      <div class="card-head">
        <Scope session={session} rows={[...root.children.keys()]} />
        <select
          aria-label="Whose time"
          value={measure}
          onChange={(event) => setMeasure(event.currentTarget.value as Measure)}
        >
          {MEASURES.map(([value, label]) => (
            <option key={value} value={value}>
              {label}
            </option>
          ))}
        </select>
      </div>
      <Flames session={session} root={root} format={duration} />
    </>
  );
}
