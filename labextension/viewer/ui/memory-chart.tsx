/** Reserved memory, and used memory stacked by the line or the library that allocated it. */

import { useMemo } from "preact/hooks";
import type { Memory } from "../data/model.ts";
import { originOf } from "../data/places.ts";
import type { Envelope } from "../data/steps.ts";
import type { Session } from "../session.ts";
import { mix } from "../theme.ts";
import { bytes, byteTicks, words } from "../units.ts";
import { type Layer, LibraryKeys, layers } from "./library-stack.tsx";
import { Facts, holderColour, holderName, SourceLine, Swatch } from "./parts.tsx";
import { Plot, type PlotData } from "./plot.tsx";
import type { Scale } from "./scale.ts";
import { stairs } from "./stairs.ts";

export interface Reduced {
  memory: Memory;
  used: Envelope;
  reserved: Envelope;
  /** Only while it is stacked by library. */
  stack?: Layer[];
}

export function reduceMemory(session: Session, memory: Memory, scale: Scale): Reduced {
  const { span, width } = scale;
  const [used, reserved] = [memory.used.reduce(span, width), memory.reserved.reduce(span, width)];
  if (!isByLibrary(session, memory)) return { memory, used, reserved };
  return { memory, used, reserved, stack: layers(session, memory, [used, reserved], scale) };
}

function isByLibrary({ state }: Session, memory: Memory): boolean {
  return state.stacking === "library" && memory.hasLibraries;
}

function libraryShapes(stack: Layer[], unit: number): PlotData {
  let below = new Float64Array(stack[0].sizes.length);
  const areas = stack.map(({ sizes, colour }) => {
    below = below.map((size, x) => size + sizes[x]);
    return stairs(below, unit, { fill: "tozeroy", fillcolor: colour });
  });
  return areas.reverse();
}

function lineShapes(session: Session, { memory, used, reserved }: Reduced, unit: number): PlotData {
  const { palette, trace } = session;
  const { bands } = memory;
  const area = (fillcolor: string) => ({ fill: "tozeroy", fillcolor });
  const tops = bands.places.map(() => new Float64Array(used.peaks.length));
  const unpaired = new Float64Array(used.peaks.length);
  for (const [x, step] of used.peaks.entries()) {
    const sizes = bands.at(step);
    if (!sizes) unpaired[x] = used.highs[x];
    for (let band = 0, top = 0; sizes && band < tops.length; band++) {
      top += sizes[band];
      tops[band][x] = top;
    }
  }
  const data: PlotData = [];
  if (memory.reserved.highest) {
    const line = { width: 1, color: palette.rest };
    data.push(stairs(reserved.highs, unit, { ...area(reservedColour(session, memory)), line }));
  }
  if (bands.hasRest) data.push(stairs(used.highs, unit, area(palette.rest)));
  if (memory.used.changes > bands.lastStep)
    data.push(stairs(unpaired, unit, area(unpairedColour(session))));
  const found = bands.places.map((id) => session.search?.matchesPlace(trace.places.byId(id)));
  const colour = (band: number) =>
    mix(
      holderColour(session, bands.places[band]),
      palette.background,
      found[band] || !found.includes(true) ? 1 : 0.25,
    );
  data.push(...tops.map((top, band) => stairs(top, unit, area(colour(band)))).reverse());
  return data;
}

function shapes(session: Session, reduced: Reduced, unit: number): PlotData {
  const [{ palette }, { memory, used, stack }] = [session, reduced];
  if (stack) return libraryShapes(stack, unit);
  const data = lineShapes(session, reduced, unit);
  if (!memory.used.highest) return data;
  // What was used for only part of a pixel's time is paler, so dips show as well as spikes.
  const outline = { line: { width: 1, color: mix(palette.ink, palette.background, 0.6) } };
  const veil = { fill: "tonexty", fillcolor: `${palette.background}55` };
  return [...data, stairs(used.lows, unit, {}), stairs(used.highs, unit, { ...outline, ...veil })];
}

/** Other libraries' memory has no blocks to draw over it, so it must not look like a backdrop. */
function reservedColour({ palette }: Session, { space }: Memory): string {
  return space.kind === "other"
    ? mix(palette.bands[0], palette.background, 0.55)
    : palette.reserved;
}

function unpairedColour({ palette, memory }: Session): string {
  return memory?.bands.places.length ? palette.kernels[5] : palette.bands[0];
}

interface Props {
  session: Session;
  reduced: Reduced;
  scale: Scale;
}

export function MemoryChart({ session, reduced, scale }: Props) {
  const { memory, used, reserved, stack = [] } = reduced;
  const stacked = used.highs.map((_, x) => stack.reduce((sum, { sizes }) => sum + sizes[x], 0));
  const height = session.options.compact ? 96 : 150;
  const top = Math.max(...used.highs, ...reserved.highs, ...stacked, 1) * 1.08;
  const unit = top / height;
  const data = useMemo(
    () => shapes(session, reduced, unit),
    [reduced, session.palette, session.search],
  );
  const { moment } = session.state;
  const step = moment === null ? memory.used.peak : memory.used.after(moment);
  const marker = scale.x(memory.used.timeOf(step));
  const refusals = memory.refusals.map((oom) => scale.x(oom.time_ns ?? Number.NaN));
  const inSight = (x: number) => x >= 0 && x <= scale.width;
  return (
    <div class="row memory" style={{ height: `${height}px` }} data-lane="memory">
      <div class="label">
        {top > 2 &&
          byteTicks(top * 0.95).map((size) => (
            <span key={size} class="tick" style={{ bottom: `${size / unit}px` }}>
              {bytes(size)}
            </span>
          ))}
      </div>
      <div class="area">
        <Plot data={data} width={scale.width} height={height} yRange={[0, height]} />
        {byteTicks(top * 0.95).map((size) => (
          <i key={size} class="level" style={{ bottom: `${size / unit}px` }} />
        ))}
        {[...new Set(refusals.filter(inSight).map(Math.round))].map((x) => (
          <i key={x} class="refusal" style={{ left: `${x}px` }} />
        ))}
        {memory.used.highest > 0 && inSight(marker) && (
          <i
            class="moment"
            style={{
              left: `${marker}px`,
              height: `${Math.min((stacked[Math.floor(marker)] || memory.used.totals[step]) / unit, height)}px`,
            }}
          />
        )}
      </div>
    </div>
  );
}

export function MemoryLegend({ session, memory }: { session: Session; memory: Memory }) {
  const { space } = memory;
  const spaces = session.model.spaces.all();
  const Keys = isByLibrary(session, memory) ? LibraryKeys : LineKeys;
  const choose = (event: Event) =>
    session.set({ space: (event.target as HTMLSelectElement).value, moment: null });
  return (
    <div class="legend">
      {spaces.length > 1 ? (
        <select aria-label="Kind of memory" value={space.key} onChange={choose}>
          {spaces.map(({ key, label }) => (
            <option key={key} value={key}>
              {label}
            </option>
          ))}
        </select>
      ) : (
        <b>{space.label}</b>
      )}
      <div>
        <Keys session={session} memory={memory} />
      </div>
      {memory.hasLibraries && (
        <fieldset class="stacking" aria-label="Stack memory">
          {(["line", "library"] as const).map((stacking) => (
            <button
              key={stacking}
              type="button"
              aria-pressed={session.state.stacking === stacking}
              onClick={() => session.set({ stacking })}
            >
              By {stacking}
            </button>
          ))}
        </fieldset>
      )}
    </div>
  );
}

function LineKeys({ session, memory }: { session: Session; memory: Memory }) {
  const { palette, trace } = session;
  const { bands, space } = memory;
  return (
    <>
      {bands.places.map((place) => {
        const known = place >= 0 ? trace.places.byId(place) : undefined;
        const matched = session.search?.matchesPlace(known);
        return (
          <span key={place} title={known?.source} class={matched ? "match" : ""}>
            <Swatch colour={holderColour(session, place)} />
            {holderName(session, place)}
          </span>
        );
      })}
      {bands.hasRest && (
        <span>
          <Swatch colour={palette.rest} />
          other lines
        </span>
      )}
      {memory.used.changes > bands.lastStep && (
        <span>
          <Swatch colour={unpairedColour(session)} />
          used, not yet split by line
        </span>
      )}
      {memory.reserved.highest > 0 && (
        <span>
          <i class="swatch outlined" style={{ background: reservedColour(session, memory) }} />
          {space.kind === "other" ? "taken from the driver; arrays are not followed" : "reserved"}
        </span>
      )}
    </>
  );
}

export function MemoryTip({
  session,
  reduced,
  x,
}: {
  session: Session;
  reduced: Reduced;
  x: number;
}) {
  const { trace, palette } = session;
  const { memory, used, reserved, stack } = reduced;
  const step = used.peaks[x];
  const shares =
    stack?.map(({ name, colour, sizes }) => ({ name, colour, size: sizes[x] })) ??
    Array.from(memory.bands.at(step) ?? [], (size, band) => {
      const place = memory.bands.places[band];
      if (place === undefined) return { name: "other lines", colour: palette.rest, size };
      return { name: holderName(session, place), colour: holderColour(session, place), size };
    });
  const allocator = trace.frame("allocator");
  const row = memory.used.rows[step];
  const change = step ? memory.used.totals[step] - memory.used.totals[step - 1] : 0;
  const dips = used.lows[x] < used.highs[x];
  return (
    <>
      <Facts
        facts={[
          ["Used", memory.used.highest ? bytes(used.highs[x]) : undefined],
          ["Lowest here", dips ? bytes(used.lows[x]) : undefined],
          ["Reserved", memory.reserved.highest ? bytes(reserved.highs[x]) : undefined],
        ]}
      />
      <div class="shares">
        {shares
          .filter(({ size }) => size > 0)
          .reverse()
          .map(({ name, colour, size }, index) => (
            <div key={index}>
              <Swatch colour={colour} />
              <span>{name}</span>
              <span>{bytes(size)}</span>
            </div>
          ))}
      </div>
      {step > 0 && (
        <div class="latest">
          <span class="muted">
            After {change < 0 ? "a free" : "an allocation"} of {bytes(Math.abs(change))} (
            {words(allocator.text("pool", row) ?? "unknown pool")})
          </span>
          <SourceLine session={session} place={trace.places.of(originOf(allocator, row))} />
        </div>
      )}
    </>
  );
}
