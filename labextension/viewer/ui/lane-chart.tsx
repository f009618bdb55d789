/** The lanes: a heatmap with one cell a pixel, of which only the rows in sight are drawn. */

import { useMemo } from "preact/hooks";
import type { Lane } from "../data/lanes.ts";
import { Pixels, type Run } from "../data/track.ts";
import { titleOf } from "../describe.ts";
import type { Session } from "../session.ts";
import { mix, type Palette } from "../theme.ts";
import { Plot, type PlotData } from "./plot.tsx";
import type { Scale } from "./scale.ts";

export const LANE_HEIGHT = 22;
const LABEL_PIXELS = 36;
const ROLES = ["copy", "wait", "compile", "driver", "call", "range", "failure", "faded"] as const;

const ROLE_OF_FRAME: Partial<Record<string, (typeof ROLES)[number]>> = {
  copies: "copy",
  compiles: "compile",
  driver_calls: "driver",
};

export interface DrawnLane {
  lane: Lane;
  index: number;
  runs: Run[];
  busy: Float64Array;
}

export function lanesInSight(session: Session): number {
  return session.options.compact ? 14 : 18;
}

export function reduceLanes(
  session: Session,
  lanes: Lane[],
  first: number,
  scale: Scale,
): DrawnLane[] {
  return lanes.slice(first, first + lanesInSight(session) + 1).map((lane, offset) => {
    const pixels = new Pixels(lane.tracks, scale.span, scale.width, session.search?.matcher);
    const runs = joinedByLine(session, pixels.runs());
    return { lane, index: first + offset, runs, busy: pixels.busy };
  });
}

/** A line's samples differ in what the line had called. The widest stands for those in a row. */
function joinedByLine({ trace }: Session, runs: Run[]): Run[] {
  const places = trace.places.column(trace.frame("samples"));
  const joined: Run[] = [];
  let widest = 0;
  for (const run of runs) {
    const [last, width] = [joined.at(-1), run.right - run.left];
    const continues =
      last?.frame === "samples" && run.frame === "samples" && last.right === run.left;
    if (continues && places[last.row] === places[run.row]) {
      last.right = run.right;
      if (width > widest) [last.row, widest] = [run.row, width];
    } else {
      joined.push(run);
      widest = width;
    }
  }
  return joined;
}

/** The span at a pixel, or one that is close by, since many are a single pixel wide. */
export function runNear({ runs }: DrawnLane, x: number): Run | undefined {
  const distance = (run: Run) => Math.max(run.left - x, x - run.right + 1, 0);
  return runs.filter((run) => distance(run) <= 4).sort((a, b) => distance(a) - distance(b))[0];
}

/** Each colour in full, then paler, for pixels that are mostly idle. */
function colours(palette: Palette): string[] {
  const full = [...ROLES.map((role) => palette[role]), ...palette.kernels, ...palette.samples];
  return full.flatMap((colour) => [colour, mix(colour, palette.background, 0.62)]);
}

/** Which of the palette's kernel colours a launch has. */
export function kernelHue({ trace, palette }: Session, row: number): number {
  return Math.max(trace.frame("launches").small("kernel")[row], 0) % palette.kernels.length;
}

function colourOf(session: Session, { frame, row, track }: Run): number {
  const role = (name: (typeof ROLES)[number]) => ROLES.indexOf(name);
  if (track.role === "failure") return role("failure");
  const { search } = session;
  if (search && !search.matcher(frame)?.(row)) return role("faded");
  if (track.role === "call" || track.role === "range") return role(track.role);
  if (frame === "launches") return ROLES.length + kernelHue(session, row);
  if (frame === "samples") {
    const { trace, palette } = session;
    const place = trace.places.column(trace.frame(frame))[row] + 1;
    return ROLES.length + palette.kernels.length + (place % palette.samples.length);
  }
  return role(ROLE_OF_FRAME[frame] ?? "wait");
}

function heatmap(session: Session, drawn: DrawnLane[], width: number): PlotData {
  const z = drawn.map(({ runs, busy }) => {
    const cells = new Array<number | null>(width).fill(null);
    for (const [index, run] of runs.entries()) {
      const colour = 2 * colourOf(session, run);
      const wide = run.right - run.left > 3;
      const solid = wide || run.track.role === "failure" || session.search;
      // A gap tells a wide span from the next.
      const right = wide && runs[index + 1]?.left === run.right ? run.right - 1 : run.right;
      for (let x = run.left; x < right; x++)
        cells[x] = solid || busy[x] >= 0.5 ? colour : colour + 1;
      // One pale pixel with nothing around it would be overlooked.
      const before = runs[index - 1]?.right ?? Number.NEGATIVE_INFINITY;
      const after = runs[index + 1]?.left ?? Number.POSITIVE_INFINITY;
      if (run.left - before >= 2 && after - run.right >= 2) {
        cells.fill(colour, run.left, Math.max(run.right, run.left + 2));
      }
    }
    return cells;
  });
  const scale = colours(session.palette);
  const zmax = scale.length - 1;
  const colorscale = scale.map((colour, index) => [index / zmax, colour]);
  const cells = { z, x0: 0.5, dx: 1, y0: 0.5, dy: 1, zmin: 0, zmax, colorscale };
  return [{ type: "heatmap", ...cells, showscale: false, hoverinfo: "skip" } as PlotData[number]];
}

interface Props {
  session: Session;
  drawn: DrawnLane[];
  total: number;
  scale: Scale;
  onScroll(firstLane: number): void;
}

export function LaneChart({ session, drawn, total, scale, onScroll }: Props) {
  const data = useMemo(() => heatmap(session, drawn, scale.width), [drawn, session.palette]);
  const { item } = session.state;
  const scrolled = (event: Event) =>
    onScroll(Math.floor((event.target as HTMLElement).scrollTop / LANE_HEIGHT));
  const height = (lanes: number) => `${lanes * LANE_HEIGHT}px`;
  return (
    <div class="lanes" style={{ maxHeight: height(lanesInSight(session)) }} onScroll={scrolled}>
      <div style={{ height: height(total) }}>
        <div class="in-sight" style={{ top: height(drawn[0].index) }}>
          <Plot
            data={data}
            width={scale.width}
            height={drawn.length * LANE_HEIGHT}
            yRange={[drawn.length, 0]}
          />
          {drawn.map(({ lane, index, runs }) => (
            <div key={index} class={`row lane ${lane.heading ? "heading" : ""}`} data-lane={index}>
              <div class="label" title={lane.label}>
                {lane.label}
              </div>
              <div class="area">
                {runs.map((run) => {
                  const width = run.right - run.left;
                  const chosen = run.frame === item?.frame && run.row === item.row;
                  if (width < LABEL_PIXELS && !chosen) return null;
                  const faded = ROLES[colourOf(session, run)] === "faded";
                  return (
                    <span
                      key={run.left}
                      class={`bar ${faded ? "faded" : run.track.role} ${chosen ? "chosen" : ""}`}
                      style={{ left: `${run.left}px`, width: `${width}px` }}
                    >
                      {width >= LABEL_PIXELS && titleOf(session.trace, run)}
                    </span>
                  );
                })}
              </div>
            </div>
          ))}
        </div>
      </div>
    </div>
  );
}
