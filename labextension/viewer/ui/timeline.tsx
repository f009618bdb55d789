/** Memory and lanes on one time axis, with the cursor and the selection over both. */

import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import type { Lane } from "../data/lanes.ts";
import { spikeNear } from "../data/steps.ts";
import type { Item } from "../data/trace.ts";
import { describe } from "../describe.ts";
import { failureOf, spanOf } from "../evidence.ts";
import type { Session } from "../session.ts";
import { count, moment, timeTicks } from "../units.ts";
import { useGestures } from "./gestures.ts";
import { LANE_HEIGHT, LaneChart, lanesInSight, reduceLanes, runNear } from "./lane-chart.tsx";
import { MemoryChart, MemoryLegend, MemoryTip, reduceMemory } from "./memory-chart.tsx";
import { Facts, Prose, SourceLine, Swatch, useWidth } from "./parts.tsx";
import { type Cursor, MEMORY, Scale } from "./scale.ts";
import type { Part } from "./sight.ts";
import { openTab } from "./tabs.tsx";
import { Toolbar } from "./toolbar.tsx";

/** Room for the lanes' scroll bar. */
const RIGHT_MARGIN = 16;

export function Timeline({ session }: { session: Session }) {
  const [ref, width] = useWidth<HTMLElement>();
  const gutter = session.options.compact ? 84 : width < 800 ? 140 : 164;
  const [from, to] = session.span;
  const pixels = width - gutter - RIGHT_MARGIN;
  const scale = useMemo(() => new Scale([from, to], pixels), [from, to, pixels]);
  return (
    <section
      ref={ref}
      class="timeline"
      style={{ "--gutter": `${gutter}px`, "--width": `${pixels}px` }}
    >
      <Toolbar session={session} />
      {pixels >= 20 && <Charts session={session} scale={scale} gutter={gutter} />}
    </section>
  );
}

function Charts({ session, scale, gutter }: { session: Session; scale: Scale; gutter: number }) {
  const { trace, memory, search, state } = session;
  const lanes = session.model.lanes.all();
  const [scrolledTo, setScrolledTo] = useState(0);
  const first = Math.max(Math.min(scrolledTo, lanes.length - lanesInSight(session)), 0);
  const drawn = useMemo(
    () => reduceLanes(session, lanes, first, scale),
    [lanes, first, scale, search],
  );
  const reduced = useMemo(
    () => memory && reduceMemory(session, memory, scale),
    [memory, scale, trace.version, state.stacking, state.theme],
  );

  const itemAt = ({ x, lane }: Cursor): Item | undefined => {
    const run = drawn[lane - first] && runNear(drawn[lane - first], x);
    return run && { frame: run.frame, row: run.row };
  };
  const pick = (at: Cursor): Part[] => {
    if (at.lane !== MEMORY || !reduced) {
      const item = itemAt(at) ?? null;
      session.set({ item });
      if (item?.frame === "ranges") session.select(describe(session.model, item).span);
      return item ? ["details"] : [];
    }
    const { used } = reduced.memory;
    session.set({
      moment: used.rowsAt(reduced.used.peaks[spikeNear(reduced.used, at.x)]),
      item: null,
    });
    if (!used.highest) return [];
    if (!["flame", "addresses"].includes(openTab(session)?.key ?? ""))
      session.set({ tab: "blocks" });
    return ["charts", "tabs"];
  };
  const { cursor, dragged, isSeeking, handlers } = useGestures({
    session,
    scale,
    gutter,
    lanes: lanes.length,
    pick,
  });

  // The keyboard, a table or a finding can lead to a lane that is scrolled away.
  const scrollTo = (lane: number) => {
    const scroller = handlers.ref.current?.querySelector(".lanes");
    if (scroller && lane >= 0 && (lane < first || lane >= first + lanesInSight(session)))
      scroller.scrollTop = lane * LANE_HEIGHT;
  };
  useLayoutEffect(() => {
    // The pointer can be on a lane that is partly in sight.
    if (cursor && cursor.lane !== first + lanesInSight(session)) scrollTo(cursor.lane);
  }, [cursor?.lane]);
  useLayoutEffect(() => {
    const { item } = state;
    if (!item || cursor || lanes.length <= lanesInSight(session)) return;
    const hasIt = ({ tracks }: Lane) =>
      tracks.some((track) => track.frame === item.frame && track.has(item.row));
    scrollTo(lanes.findLastIndex(hasIt));
  }, [state.item?.frame, state.item?.row]);
  useLayoutEffect(() => {
    if (state.finding && failureOf(trace, state.finding)) scrollTo(0);
  }, [state.finding]);

  const { base, ticks } = timeTicks(scale.span, scale.width / 90, trace.timed);
  const selection = dragged ?? state.selection;
  const shown = state.finding && spanOf(session.model, state.finding);
  const evidence = shown && scale.box(shown);
  const selected = selection && scale.box(selection);
  const item = cursor && itemAt(cursor);
  return (
    <div
      class="charts"
      role="application"
      aria-label="Memory and lanes over time"
      // biome-ignore lint/a11y/noNoninteractiveTabindex: it takes the keys that the toolbar lists
      tabIndex={0}
      aria-busy={isSeeking}
      data-from={scale.span[0]}
      data-to={scale.span[1]}
      {...handlers}
    >
      {memory && <MemoryLegend session={session} memory={memory} />}
      <div class="views">
        <div class="row ruler">
          <div class="label">{trace.timed ? base : "event number"}</div>
          <div class="area">
            {ticks.map(({ at, label }) => (
              <span key={at} style={{ left: `${scale.x(at)}px` }}>
                {scale.x(at) < scale.width - 7 * label.length + RIGHT_MARGIN - 4 && label}
              </span>
            ))}
          </div>
        </div>
        {reduced && <MemoryChart session={session} reduced={reduced} scale={scale} />}
        {drawn.length > 0 && (
          <LaneChart
            session={session}
            drawn={drawn}
            total={lanes.length}
            scale={scale}
            onScroll={setScrolledTo}
          />
        )}
        <div class="overlay">
          {ticks.map(({ at }) => (
            <i key={at} class="gridline" style={{ left: `${scale.x(at)}px` }} />
          ))}
          {evidence && <i class="evidence-span" style={evidence} />}
          {selected && <i class="selection" style={selected} />}
          {cursor && (
            <i
              class={cursor.x > scale.width - 110 ? "cursor late" : "cursor"}
              style={{ left: `${cursor.x}px` }}
            >
              <span>{moment(scale.time(cursor.x), scale.resolution, trace.timed)}</span>
            </i>
          )}
        </div>
        {cursor?.lane === MEMORY && reduced && (
          <Tip x={gutter + cursor.x} lane="memory">
            <MemoryTip session={session} reduced={reduced} x={spikeNear(reduced.used, cursor.x)} />
          </Tip>
        )}
        {item && (
          <Tip x={gutter + cursor.x} lane={cursor.lane}>
            <EventTip session={session} item={item} />
          </Tip>
        )}
      </div>
      <LaneLegend session={session} below={lanes.length - first - lanesInSight(session)} />
    </div>
  );
}

/** Stays inside the charts, as a notebook clips whatever leaves an output. */
function Tip({
  x,
  lane,
  children,
}: {
  x: number;
  lane: number | string;
  children: preact.ComponentChildren;
}) {
  const ref = useRef<HTMLDivElement>(null);
  useLayoutEffect(() => {
    const tip = ref.current;
    const views = tip?.parentElement;
    const row = views?.querySelector(`[data-lane="${lane}"]`)?.getBoundingClientRect();
    if (!tip || !views || !row) return;
    const frame = views.getBoundingClientRect();
    const fitsRight = x + 14 + tip.offsetWidth <= frame.width;
    const wanted = lane === "memory" ? row.top : row.bottom;
    tip.style.left = `${fitsRight ? x + 14 : Math.max(x - 14 - tip.offsetWidth, 0)}px`;
    tip.style.top = `${Math.min(wanted - frame.top, frame.height + 20 - tip.offsetHeight)}px`;
  });
  return (
    <div ref={ref} class="tip" role="tooltip">
      {children}
    </div>
  );
}

function EventTip({ session, item }: { session: Session; item: Item }) {
  const { title, message, facts, origin } = describe(session.model, item);
  return (
    <>
      <b class="name">{title}</b>
      {message && (
        <p class="name">
          <Prose text={message} />
        </p>
      )}
      <Facts facts={facts.filter(([, value]) => value).slice(0, 4)} />
      <SourceLine session={session} place={session.trace.places.of(origin)} />
    </>
  );
}

/** `below` is how many lanes are scrolled away under the last, as a scroll bar may be hidden. */
function LaneLegend({ session, below }: { session: Session; below: number }) {
  const { palette, trace, options } = session;
  const entries = [
    ["launches", "kernel", palette.kernels.slice(0, 3)],
    ["copies", "copy", [palette.copy]],
    ["launches", "launch call", [palette.call]],
    ["syncs", "wait", [palette.wait]],
    ["compiles", "compile", [palette.compile]],
    ["driver_calls", "driver", [palette.driver]],
    ["samples", "host code", palette.samples],
  ] as const;
  const shown = entries.filter(([frame]) => trace.frame(frame).length);
  if (options.compact || !shown.length) return null;
  return (
    <div class="legend under">
      <span>{below > 0 && `↓ ${count(below, "more lane")}`}</span>
      <div>
        {shown.map(([, label, colours]) => (
          <span key={label}>
            {colours.map((colour) => (
              <Swatch key={colour} colour={colour} />
            ))}
            {label}
          </span>
        ))}
        <span>paler: idle for most of that pixel</span>
      </div>
    </div>
  );
}
