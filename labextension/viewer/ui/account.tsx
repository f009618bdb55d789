/** Where the time went and what made the peak, each in one sentence. */

import type { ComponentChildren } from "preact";
import { useMemo } from "preact/hooks";
import type { Shares } from "../data/column-codec.ts";
import { peakSentence } from "../peak.ts";
import type { Session } from "../session.ts";
import type { Palette } from "../theme.ts";
import { bytes, duration, percent, words } from "../units.ts";
import { Swatch } from "./parts.tsx";

/** The account that a live view starts with is of a few milliseconds, and soon out of date. */
const TELLING_NS = 1e9;

/** Smaller parts are named only to whoever points at the bar. */
const LEAST_NAMED = 0.005;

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

const PEAK_MEANINGS: Partial<Record<string, string>> = {
  in_use: "That line or a later one uses these arrays, or they are results",
  temporaries: "That line makes these blocks and frees them again",
  unused: "An earlier line was the last to use these arrays",
  unknown: "The trace does not tell whether these blocks are used again",
};

export function partColour(palette: Palette, part: string): string {
  return palette.parts[part] ?? palette.faded;
}

export function Account({ session }: { session: Session }) {
  const { trace, palette } = session;
  if (!trace.headline) return null;
  const { between_cells: between, ...parts } = trace.headline.parts;
  const total = Object.values(parts).reduce((sum, ns) => sum + ns, 0);
  if (!trace.whole && total < TELLING_NS) return null;
  return (
    <ShareBar
      label="Where the time went"
      shares={{ ...trace.headline, parts }}
      format={duration}
      colour={(part) => partColour(palette, part)}
      meanings={MEANINGS}
    >
      {between >= total / 100 && <span>and {duration(between)} between cells</span>}
    </ShareBar>
  );
}

/** Python explains a peak that is worth lowering. Any other is summed here, as is a newer one. */
export function PeakAccount({ session }: { session: Session }) {
  const { trace, model, palette } = session;
  const explained = Object.values(trace.peak?.parts ?? {}).reduce((sum, size) => sum + size, 0);
  const peak = model.fullest?.peak ?? 0;
  const isExplained = trace.peak && (trace.whole || peak <= explained);
  const sentence = useMemo(
    () => (isExplained ? undefined : peakSentence(model)),
    [trace, isExplained, peak],
  );
  if (!isExplained || !trace.peak) {
    return sentence ? (
      <section class="account" aria-label="What made the peak">
        <Sentence text={sentence} />
      </section>
    ) : null;
  }
  const colour = (part: string) => palette.peak[part] ?? palette.faded;
  return (
    <ShareBar
      label="What made the peak"
      shares={trace.peak}
      format={bytes}
      colour={colour}
      meanings={PEAK_MEANINGS}
    />
  );
}

function Sentence({ text }: { text: string }) {
  // The quoted line may have backticks of its own.
  const [lead, code, rest] = text.split(/`(.*)`/s);
  return (
    <p>
      {lead}
      {code && <code>{code}</code>}
      {rest}
    </p>
  );
}

interface BarProps {
  label: string;
  shares: Shares;
  format(amount: number): string;
  colour(part: string): string;
  meanings: Partial<Record<string, string>>;
  children?: ComponentChildren;
}

function ShareBar({ label, shares, format, colour, meanings, children }: BarProps) {
  const parts = Object.entries(shares.parts).filter(([, amount]) => amount);
  const total = parts.reduce((sum, [, amount]) => sum + amount, 0);
  return (
    <section class="account" aria-label={label}>
      <Sentence text={shares.sentence} />
      <div class="shares">
        {parts.map(([part, amount]) => (
          <i
            key={part}
            title={`${words(part)}: ${format(amount)}. ${meanings[part] ?? ""}`}
            style={{ flexGrow: amount, background: colour(part) }}
          />
        ))}
      </div>
      <div class="legend">
        <div>
          {parts
            .filter(([, amount]) => amount >= total * LEAST_NAMED)
            .map(([part, amount]) => (
              <span key={part} title={`${format(amount)}. ${meanings[part] ?? ""}`}>
                <Swatch colour={colour(part)} />
                {words(part)} {percent(amount / total)}
              </span>
            ))}
          {children}
        </div>
      </div>
    </section>
  );
}
