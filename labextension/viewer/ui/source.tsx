/** The user's cells and files, with what each line cost and its findings. */

import { Fragment } from "preact";
import { useMemo, useState } from "preact/hooks";
import { entry } from "../data/arrays.ts";
import type { Finding } from "../data/rows.ts";
import {
  type Costs,
  costsOfLines,
  FIGURES,
  type Figure,
  type LineCost,
  stretchesOf,
  textOf,
} from "../data/source.ts";
import type { Session } from "../session.ts";
import { bytes, count, duration, gain, kindTitle, moment, percent } from "../units.ts";
import { Prose, useFirst } from "./parts.tsx";
import { Scope } from "./totals.tsx";

const COLUMNS = {
  host_ns: { title: "Host time", noun: "host time", format: duration },
  gpu_ns: { title: "GPU time", noun: "GPU time", format: duration },
  peak_bytes: { title: "At the peak", noun: "memory", format: bytes },
} satisfies Record<Figure, object>;
/** A figure with less than this share of its column is greyed, and keeps no line unfolded. */
const MINOR_SHARE = 0.02;
const WORTH_SAYING = 0.05;

interface Listing {
  file: string;
  lines: Map<number, LineCost>;
  findings: Finding[];
}

/** Whether some line that did something has its text. */
export function hasSource({ trace }: Session): boolean {
  return !trace.empty && trace.rows.sources.length > 0;
}

export function Source({ session }: { session: Session }) {
  const { trace, memory, search } = session;
  const { selection, finding } = session.state;
  const [costs, listings] = useMemo(() => {
    const costs = costsOfLines(trace, selection, memory);
    return [costs, listingsOf(session, costs)];
  }, [session.revision, selection, memory]);
  const isFound = ({ file, lines }: Listing) =>
    [...lines.keys()].some((line) => search?.matchesPlace(trace.places.of({ file, line })));
  // What a search finds comes first, so that it is in sight.
  const found = search ? listings.filter(isFound) : [];
  const [first, more] = useFirst([...new Set([...found, ...listings])], 4, 10);
  const ofFinding = listings.filter(({ findings }) => finding && findings.includes(finding));
  return (
    <>
      <Scope session={session} rows={listings} />
      {[...new Set([...first, ...ofFinding])].map((listing) => (
        <File key={listing.file} session={session} costs={costs} listing={listing} />
      ))}
      {more}
      {listings.length > 0 && <Key session={session} costs={costs} />}
    </>
  );
}

function shareOf({ totals }: Costs, figure: Figure, amount: number): number {
  return amount / totals[figure] || 0;
}

/** Those with errors and warnings first, and then the costliest. */
function listingsOf({ trace, state: { selection } }: Session, costs: Costs): Listing[] {
  const listings = new Map<string, Listing>();
  const listingOf = (file: string) =>
    entry(listings, file, () => ({ file, lines: new Map(), findings: [] }));
  for (const [file, lines] of costs.files) listingOf(file).lines = lines;
  for (const finding of trace.rows.findings) {
    const { start_ns = Number.NEGATIVE_INFINITY, end_ns = Number.POSITIVE_INFINITY } = finding;
    const isSelected = !selection || (start_ns <= selection[1] && end_ns >= selection[0]);
    const place = trace.places.of(finding);
    if (!isSelected || finding.actionable === false) continue;
    if (place?.line) listingOf(place.file).findings.push(finding);
  }
  const weight = ({ lines, findings }: Listing) => {
    let sum = findings.some(({ severity }) => severity !== "info") ? 2 : 0;
    for (const { own } of lines.values()) {
      sum += (own.host_ns + own.gpu_ns) / (costs.totals.host_ns + costs.totals.gpu_ns) || 0;
      sum += shareOf(costs, "peak_bytes", own.peak_bytes);
    }
    return sum;
  };
  const withText = new Set(trace.rows.sources.map(({ file }) => file));
  return [...listings.values()]
    .filter(({ file }) => withText.has(file))
    .map((listing) => ({ listing, weight: weight(listing) }))
    .sort((a, b) => b.weight - a.weight)
    .map(({ listing }) => listing);
}

interface Props {
  session: Session;
  costs: Costs;
  listing: Listing;
}

function File({ session, costs, listing }: Props) {
  const { trace, search } = session;
  const { file, lines, findings } = listing;
  const text = useMemo(() => textOf(trace, file), [session.revision, file]);
  const [opened, setOpened] = useState<number[]>([]);
  const figures = FIGURES.filter((figure) => costs.totals[figure]);
  const lineOf = (finding: Finding) => trace.places.of(finding)?.line ?? 0;
  const isFound = (line: number) =>
    search?.matchesPlace(trace.places.of({ file, line })) || search?.matchesText(text.lines[line]);
  const isCostly = (line: number) =>
    figures.some((at) => shareOf(costs, at, lines.get(line)?.all[at] ?? 0) >= MINOR_SHARE);
  const costly = [...lines.keys()].filter(isCostly);
  const notable = [
    ...(costly.length ? costly : lines.keys()),
    ...findings.map(lineOf),
    ...(search ? [...text.lines.keys()].filter(isFound) : []),
  ];
  const name = trace.places.of({ file })?.label;
  const row = (line: number) => (
    <Fragment key={line}>
      <div class={`line ${isFound(line) ? "match" : ""}`}>
        {figures.map((figure) => (
          <Bar key={figure} costs={costs} figure={figure} cost={lines.get(line)} />
        ))}
        <LineNumber session={session} file={file} line={line} source={text.lines[line]} />
        <code style={{ "--indent": text.lines[line]?.search(/\S|$/) }}>{text.lines[line]}</code>
      </div>
      {findings.map(
        (each, at) => lineOf(each) === line && <Remark key={at} session={session} finding={each} />,
      )}
    </Fragment>
  );
  return (
    <section
      class="source"
      aria-label={`Source of ${name}`}
      style={{ "--figures": figures.length }}
    >
      <div class="line heads">
        {figures.map((figure) => (
          <span key={figure}>
            {COLUMNS[figure].title}
            <br />
            of {COLUMNS[figure].format(costs.totals[figure])}
          </span>
        ))}
        <span class="name" title={file}>
          <b>{name}</b> {!text.isWhole && "· only the lines that were recorded"}
        </span>
      </div>
      {stretchesOf(text, notable).map(({ first, last, kind }) => {
        const numbers = Array.from({ length: last - first + 1 }, (_, at) => first + at);
        if (kind === "unknown") return first > 1 && <div key={first} class="gap" />;
        if (kind === "shown" || numbers.some((n) => opened.includes(n))) return numbers.map(row);
        const open = () => setOpened([...opened, ...numbers]);
        return (
          <button key={first} type="button" class="link fold" onClick={open}>
            Show {count(numbers.length, "line")}
          </button>
        );
      })}
    </section>
  );
}

function Bar({ costs, figure, cost }: { costs: Costs; figure: Figure; cost?: LineCost }) {
  const [own, all] = [cost?.own[figure] ?? 0, cost?.all[figure] ?? 0];
  if (!all) return <span />;
  const { format, noun } = COLUMNS[figure];
  const called = all > own ? `, of which ${format(all - own)} in your functions that it calls` : "";
  const share = shareOf(costs, figure, all);
  return (
    <span
      class={`amount ${figure} ${share < MINOR_SHARE ? "minor" : own < all / 2 ? "caller" : ""}`}
      style={{ "--own": `${100 * shareOf(costs, figure, own)}%`, "--all": `${100 * share}%` }}
      title={`${format(all)}, ${percent(share)} of the ${noun}${called}`}
    >
      {format(all)}
    </span>
  );
}

/** It opens the editor where there is one, and else finds the line's events in the charts. */
function LineNumber(props: { session: Session; file: string; line: number; source?: string }) {
  const { session, file, line, source } = props;
  const known = session.trace.places.of({ file, line });
  const place = known && { ...known, source: source?.trim() };
  const { jump } = session.options;
  const press = () => {
    if (place && jump?.can(place)) return jump.to(place);
    session.set({ query: session.state.query === place?.label ? "" : (place?.label ?? "") });
  };
  return (
    <button type="button" class="line-number" tabIndex={-1} onClick={press}>
      {line}
    </button>
  );
}

function Remark({ session, finding }: { session: Session; finding: Finding }) {
  const { severity, kind, message, fix } = finding;
  const saved = gain(finding);
  return (
    <details class={`in-place ${severity}`} open={session.state.finding === finding}>
      <summary>
        <span class="grade">{severity}</span> <b>{kindTitle(kind)}</b>
        {saved && <span class="muted"> · {saved}</span>}
      </summary>
      <p>
        <Prose text={message} />
      </p>
      <p>
        <b>Fix</b> <Prose text={fix} />
      </p>
    </details>
  );
}

function Key({ session, costs }: { session: Session; costs: Costs }) {
  const { trace, memory } = session;
  const { totals, unplaced, peakAt = 0, files } = costs;
  const [from, to] = session.state.selection ?? trace.extent;
  const hasCallers = [...files.values()].some((lines) =>
    [...lines.values()].some(({ own, all }) => FIGURES.some((at) => all[at] > own[at])),
  );
  const elsewhere = FIGURES.filter((at) => unplaced[at] / totals[at] >= WORTH_SAYING).map(
    (at) => `${percent(unplaced[at] / totals[at])} of the ${COLUMNS[at].noun}`,
  );
  const sentences = [
    hasCallers && "The pale part of a bar is in your functions that the line calls.",
    totals.host_ns && totals.gpu_ns && "Host time leaves out waiting for the GPU, and compiling.",
    totals.peak_bytes &&
      `${memory?.space.label} peaks at ${moment(peakAt, (to - from) / 100, trace.timed)}, ` +
        "and counts for the line that allocated it.",
    elsewhere.length && `At no line of yours: ${elsewhere.join(", ")}.`,
  ];
  return <p class="scope">{sentences.filter(Boolean).join(" ")}</p>;
}
