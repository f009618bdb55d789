/** The memory chart by library: the arrays and the cache of each, then what is not followed. */

import type { Memory } from "../data/model.ts";
import type { Envelope } from "../data/steps.ts";
import type { Session } from "../session.ts";
import { mix } from "../theme.ts";
import { Swatch } from "./parts.tsx";
import type { Scale } from "./scale.ts";

export interface Layer {
  name: string;
  colour: string;
  /** Its own bytes in each pixel. */
  sizes: Float64Array;
}

const CACHE_SHADE = 0.3;

function colourOf({ palette }: Session, index: number, shade = 1): string {
  return mix(palette.bands[index % palette.bands.length], palette.background, shade);
}

/** From the bottom. */
export function layers(
  session: Session,
  memory: Memory,
  [used, reserved]: Envelope[],
  scale: Scale,
): Layer[] {
  const { libraries } = memory;
  const shares = Array.from(used.peaks, (step, x) =>
    libraries.sharesAfter(memory.used.rowsAt(step), memory.reserved.rowsAt(reserved.peaks[x])),
  );
  const layer = (part: "used" | "cached", index: number, name: string, shade: number) => ({
    name,
    colour: colourOf(session, index, shade),
    sizes: Float64Array.from(shares, (pixel) => pixel[index][part]),
  });
  const names = libraries.shown.map((library) => libraries.name(library));
  const { lacks } = session.trace.info;
  const rests = libraries.shown.map(({ library }) =>
    lacks[`blocks_of_${library}`] ? "used or cached" : "cached",
  );
  const rowsAt = (x: number) => session.trace.allocatorRowsUntil(scale.time(x));
  const unfollowed = {
    name: "not followed",
    colour: session.palette.rest,
    sizes: Float64Array.from(used.peaks, (_, x) => libraries.unfollowed(rowsAt(x), rowsAt(x + 1))),
  };
  return [
    ...names.flatMap((name, index) => [
      layer("used", index, name, 1),
      layer("cached", index, `${name}, ${rests[index]}`, CACHE_SHADE),
    ]),
    ...(libraries.hasUnfollowed ? [unfollowed] : []),
  ];
}

export function LibraryKeys({ session, memory }: { session: Session; memory: Memory }) {
  const { libraries } = memory;
  return (
    <>
      {libraries.shown.map((library, index) => (
        <span key={library.library}>
          <Swatch colour={colourOf(session, index)} />
          {library.reserved.highest > 0 && (
            <Swatch colour={colourOf(session, index, CACHE_SHADE)} />
          )}
          {libraries.name(library)}
        </span>
      ))}
      {libraries.hasUnfollowed && (
        <span>
          <Swatch colour={session.palette.rest} />
          not followed
        </span>
      )}
      {memory.reserved.highest > 0 && <span>faint: cached</span>}
    </>
  );
}
