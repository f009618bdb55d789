/** The event that the user picked: its facts, what explains it, and its stack. */

import { Lifetimes } from "../data/blocks.ts";
import type { Item } from "../data/trace.ts";
import { describe, fullName, furtherFacts, related, titleOf } from "../describe.ts";
import type { Session } from "../session.ts";
import { BlockUses, Operands } from "./arrays.tsx";
import { LaunchFigures } from "./kernel-figures.tsx";
import { Facts, PlaceName, Prose, SourceLine, useFirst, ZoomButton } from "./parts.tsx";

export function Details({ session }: { session: Session }) {
  const { model, trace } = session;
  const { item } = session.state;
  if (!item) return null;
  const { title, message, fix, facts, origin, span } = describe(model, item);
  const kernel = fullName(trace, item);
  const isSelected = String(session.state.selection) === String(span);
  return (
    <section class="card details" aria-label="Details">
      <div class="card-head">
        <b class="name">{title}</b>
        {item.frame === "ranges" && !isSelected && (
          <button type="button" onClick={() => session.select(span)}>
            Select it
          </button>
        )}
        <ZoomButton session={session} span={span} />
        <button type="button" aria-label="Close" onClick={() => session.set({ item: null })}>
          ×
        </button>
      </div>
      {kernel && <code class="full-name muted">{kernel}</code>}
      {message && (
        <p class="name">
          <Prose text={message} />
        </p>
      )}
      {fix && (
        <p class="name">
          <b>Fix</b> <Prose text={fix} />
        </p>
      )}
      <Facts facts={[...facts, ...furtherFacts(trace, item)]}>
        <Related session={session} item={item} />
      </Facts>
      {item.frame === "launches" && <LaunchFigures session={session} row={item.row} />}
      {item.frame === "blocks" ? (
        <BlockUses session={session} block={new Lifetimes(trace, "blocks").block(item.row)} />
      ) : (
        <Operands session={session} item={item} />
      )}
      {origin.stack_id === undefined ? (
        <SourceLine session={session} place={trace.places.of(origin)} />
      ) : (
        <Stack key={origin.stack_id} session={session} id={origin.stack_id} />
      )}
    </section>
  );
}

/** Facts that lead to the events which explain one. */
export function Related({ session, item }: { session: Session; item: Item }) {
  const { model, trace } = session;
  return (
    <>
      {related(model, item).map(([label, other]) => (
        <div key={label}>
          <dt>{label}</dt>
          <dd>
            <button type="button" class="link" onClick={() => session.pick(other)}>
              {titleOf(trace, other)}
            </button>{" "}
            from{" "}
            <PlaceName session={session} place={trace.places.of(describe(model, other).origin)} />
          </dd>
        </div>
      ))}
    </>
  );
}

/** Innermost first, as the line that matters most is near that end. */
export function Stack({ session, id }: { session: Session; id: number }) {
  const frames = session.trace.places.stack(id).reverse();
  const [shown, more] = useFirst(frames, Math.max(frames.findIndex((frame) => frame.user) + 4, 6));
  return (
    <div class="stack">
      {shown.map((frame, depth) => (
        <div key={depth} class={frame.user ? "" : "muted"}>
          <PlaceName session={session} place={frame} />
          <span>{frame.function}</span>
          <code>{frame.source}</code>
        </div>
      ))}
      {more}
    </div>
  );
}
