/** Small pieces that several views use. */

import type { ComponentChildren } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { OLDER } from "../data/blocks.ts";
import type { Place } from "../data/places.ts";
import type { Span } from "../data/trace.ts";
import type { Fact } from "../describe.ts";
import type { Session } from "../session.ts";
import { integer } from "../units.ts";

/** A line of code's name, as a link where the host can open it. */
export function PlaceName({ session, place }: { session: Session; place?: Place }) {
  if (!place) return <span class="muted">unknown line</span>;
  const { jump } = session.options;
  if (!jump?.can(place)) {
    return (
      <span class="place" title={place.file}>
        {place.label}
      </span>
    );
  }
  const go = (event: Event) => {
    event.stopPropagation();
    jump.to(place);
  };
  return (
    <button type="button" class="place link" title="Go to this line" onClick={go}>
      {place.label}
    </button>
  );
}

export function SourceLine({ session, place }: { session: Session; place?: Place }) {
  if (!place) return null;
  return (
    <div class="source-line">
      <PlaceName session={session} place={place} />
      {place.source && <code>{place.source}</code>}
    </div>
  );
}

/** Python's sentences, which set code between backticks. One that was cut short leaves it open. */
export function Prose({ text }: { text: string }) {
  const pieces = text.split(/`([^`]*[^`\s](?=`)|[^`]*?…)`?/);
  return <>{pieces.map((piece, at) => (at % 2 ? <code key={at}>{piece}</code> : piece))}</>;
}

export function ZoomButton({ session, span }: { session: Session; span: Span }) {
  const zoom = () => {
    session.reveal(span);
    session.seek("charts");
  };
  return (
    <button type="button" onClick={zoom}>
      Zoom to it
    </button>
  );
}

/** The name of a line that holds memory. */
export function holderName(session: Session, place: number): string {
  if (place === OLDER) return "older than the recording";
  return session.trace.places.byId(place)?.label ?? "unknown line";
}

/** The colour that a line has in the memory chart. */
export function holderColour(session: Session, place: number): string {
  const { places = [], ranks = [] } = session.memory?.bands ?? {};
  return session.palette.bands[ranks[places.indexOf(place)]] ?? session.palette.rest;
}

export function Swatch({ colour }: { colour: string }) {
  return <i class="swatch" style={{ background: colour }} />;
}

export function Facts({ facts, children }: { facts: Fact[]; children?: ComponentChildren }) {
  return (
    <dl class="facts">
      {facts
        .filter(([, value]) => value !== undefined)
        .map(([label, value]) => (
          <div key={label}>
            <dt>{label}</dt>
            <dd>{value}</dd>
          </div>
        ))}
      {children}
    </dl>
  );
}

/** The first few of many, with a button for more. */
export function useFirst<T>(all: T[], few: number, step = 50): [T[], ComponentChildren] {
  const [added, setAdded] = useState(0);
  const shown = few + added;
  const hidden = all.length - shown;
  const more = hidden > 0 && (
    <button type="button" class="link more" onClick={() => setAdded(added + step)}>
      Show {Math.min(hidden, step)} more{hidden > step && ` of ${integer(hidden)}`}
    </button>
  );
  return [all.slice(0, shown), more];
}

export function useWidth<T extends HTMLElement>() {
  const ref = useRef<T>(null);
  const [width, setWidth] = useState(0);
  useLayoutEffect(() => {
    const element = ref.current;
    if (!element) return;
    // A notebook hides what is scrolled away. Keep the last width rather than draw again.
    const measure = () => element.clientWidth && setWidth(element.clientWidth);
    const observer = new ResizeObserver(measure);
    observer.observe(element);
    measure();
    return () => observer.disconnect();
  }, []);
  return [ref, width] as const;
}
