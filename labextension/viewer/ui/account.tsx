/** Where the time went, in one sentence and one bar. */

import type { Session } from "../session.ts";
import type { Palette } from "../theme.ts";
import { duration, percent, words } from "../units.ts";
import { Swatch } from "./parts.tsx";

/** The account that a live view starts with is of a few milliseconds, and soon out of date. */
const TELLING_NS = 1e9;

const MEANINGS: Partial<Record<string, string>> = {
  kernel: "The GPU runs a kernel",
  copy: "The GPU copies or fills memory",
  host: "The GPU is idle while the host runs its own code",
  launch: "The GPU is idle between closely spaced launches",
  compile: "The GPU is idle while a kernel is compiled",
  allocate: "The GPU is idle while the driver allocates or frees",
  start_up: "The GPU is idle while a context is made or a library's kernels are loaded",
  unknown: "The trace does not tell",
};

export function partColour(palette: Palette, part: string): string {
  return palette.parts[part] ?? palette.faded;
}

export function Account({ session }: { session: Session }) {
  const { trace, palette } = session;
  if (!trace.headline) return null;
  const { between_cells: between, ...running } = trace.headline.parts;
  const parts = Object.entries(running);
  const total = parts.reduce((sum, [, ns]) => sum + ns, 0);
  if (!trace.whole && total < TELLING_NS) return null;
  const [lead, code, rest] = trace.headline.sentence.split(/`(.*)`/s);
  return (
    <section class="account" aria-label="Where the time went">
      <p>
        {lead}
        {code && <code>{code}</code>}
        {rest}
      </p>
      <div class="shares">
        {parts.map(([part, ns]) => (
          <i
            key={part}
            title={`${words(part)}: ${duration(ns)}. ${MEANINGS[part] ?? ""}`}
            style={{ flexGrow: ns, background: partColour(palette, part) }}
          />
        ))}
      </div>
      <div class="legend">
        <div>
          {parts.map(([part, ns]) => (
            <span key={part} title={`${duration(ns)}. ${MEANINGS[part] ?? ""}`}>
              <Swatch colour={partColour(palette, part)} />
              {words(part)} {percent(ns / total)}
            </span>
          ))}
          {between >= total / 100 && <span>and {duration(between)} between cells</span>}
        </div>
      </div>
    </section>
  );
}
