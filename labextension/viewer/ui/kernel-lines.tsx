/** Each sampled kernel's own source, with every line's share of its time and why it stalls. */

import { Fragment } from "preact";
import { useState } from "preact/hooks";
import { type ListedLine, type Listing, type Stretch, stretches } from "../data/kernels.ts";
import type { Search } from "../data/search.ts";
import type { Session } from "../session.ts";
import { count, duration, integer, percent } from "../units.ts";
import { useFirst } from "./parts.tsx";
import { type Column, Table } from "./table.tsx";

/** A line with less than this share of its kernel is greyed, so that the costly ones stand out. */
const MINOR_SHARE = 0.05;

export function KernelLines({ session }: { session: Session }) {
  const { trace, search } = session;
  const matches = ({ kernel, parts }: Listing) =>
    search?.matchesKernel(kernel) ||
    parts.some(({ lines }) => lines.some(({ source }) => search?.matchesText(source ?? undefined)));
  const own = trace.listings.filter(({ parts }) => parts.length);
  const others = trace.listings.filter(({ parts }) => !parts.length);
  // What a search finds comes first, so that it is in sight.
  const found = [...own.filter(matches), ...own.filter((listing) => !matches(listing))];
  const [shown, more] = useFirst(found, 5, 10);
  return (
    <>
      <p class="scope">
        Each line's share of its kernel's time, and what mostly holds it up. Sampled over the whole
        trace{session.state.selection && ", not only the selection"}.
      </p>
      {shown.map((listing) => (
        <Kernel key={trace.listings.indexOf(listing)} session={session} listing={listing} />
      ))}
      {more}
      {others.length > 0 && <WithoutLines session={session} listings={others} />}
    </>
  );
}

/** Libraries' kernels have no lines to show, but the samples still say why they stall. */
function WithoutLines({ session, listings }: { session: Session; listings: Listing[] }) {
  const { trace, search } = session;
  const columns: Column<Listing>[] = [
    {
      title: "Kernels with no lines of yours",
      value: (row) => trace.kernelName(row.kernel),
      wide: true,
    },
    { title: "Mostly", value: (row) => row.elsewhere?.stall ?? undefined },
    { title: "GPU time", value: (row) => row.gpu_ns ?? undefined, format: duration, bar: true },
    { title: "Samples", value: (row) => row.samples, format: integer },
  ];
  return (
    <Table<Listing>
      rows={listings}
      columns={columns}
      sortBy="GPU time"
      matches={search && ((row) => search.matchesKernel(row.kernel))}
    />
  );
}

function Kernel({ session, listing }: { session: Session; listing: Listing }) {
  const { trace, search } = session;
  const { kernel, gpu_ns, samples, is_rough, parts, elsewhere } = listing;
  const name = trace.kernelName(kernel);
  const facts = [
    gpu_ns === null ? "" : duration(gpu_ns),
    count(samples, "sample") + (is_rough ? ", too few to rely on" : ""),
  ];
  return (
    <section class="card" aria-label={`Lines of ${name}`}>
      <div class="card-head">
        <b class="name" title={kernel}>
          <span class={search?.matchesKernel(kernel) ? "match" : ""}>{name}</span>
        </b>
        <span class="muted">{facts.filter(Boolean).join(" · ")}</span>
      </div>
      <div class="kernel-lines">
        {parts.map(({ name, lines }) => (
          <Fragment key={name}>
            {name !== "code" && <p class="part">{name}</p>}
            {stretches(lines).map((stretch) => (
              <Lines key={stretch.lines[0].number} stretch={stretch} search={search} />
            ))}
          </Fragment>
        ))}
        {elsewhere && <Line line={elsewhere} />}
      </div>
    </section>
  );
}

function Lines({ stretch: { lines, folded }, search }: { stretch: Stretch; search?: Search }) {
  const [opened, setOpened] = useState(false);
  const isFound = ({ source }: ListedLine) => search?.matchesText(source ?? undefined);
  if (folded && !opened && !lines.some(isFound)) {
    return (
      <button type="button" class="link fold" onClick={() => setOpened(true)}>
        Show {count(lines.length, "line")} with no samples
      </button>
    );
  }
  return (
    <>
      {lines.map((line) => (
        <Line key={line.number} line={line} isFound={isFound(line)} />
      ))}
    </>
  );
}

function Line({ line, isFound }: { line: ListedLine; isFound?: boolean }) {
  const { number, source, share, stall } = line;
  const absent = number === null ? "generated code and headers" : "source left out";
  const kinds = [
    share < MINOR_SHARE && "minor",
    number === null && "elsewhere",
    isFound && "match",
  ];
  return (
    <div class={`line ${kinds.filter(Boolean).join(" ")}`}>
      <span class="stall" title={stall ?? undefined}>
        {stall}
      </span>
      <span class="line-share" style={{ "--share": `${100 * share}%` }}>
        {share > 0 && percent(share)}
      </span>
      <span class="line-number">{number}</span>
      {source === null ? <i class="muted">{absent}</i> : <code>{source}</code>}
    </div>
  );
}
