/** The tables by kernel and by line, for the selection or for everything. */

import { useMemo } from "preact/hooks";
import { byKernel, byLine, bytesAtPeak, type KernelTotal, type LineTotal } from "../data/totals.ts";
import { describe, titleOf } from "../describe.ts";
import type { Session } from "../session.ts";
import { bytes, duration, integer, moment } from "../units.ts";
import { figureColumns } from "./kernel-figures.tsx";
import { kernelHue } from "./lane-chart.tsx";
import { PlaceName, SourceLine, Swatch } from "./parts.tsx";
import { type Column, Table } from "./table.tsx";

export function Scope({ session, rows }: { session: Session; rows: unknown[] }) {
  const { selection, item } = session.state;
  const { timed } = session.trace;
  if (!selection) return <p class="scope">Everything. Drag across the chart to narrow it down.</p>;
  const length = selection[1] - selection[0];
  const [from, to] = selection.map((time) => moment(time, length / 100, timed));
  const isRange =
    item?.frame === "ranges" && String(describe(session.model, item).span) === String(selection);
  return (
    <p class="scope">
      {rows.length ? "Selected" : isRange ? "Nothing in" : "Nothing"}{" "}
      {isRange && <b class="name">{titleOf(session.trace, item)} </b>}
      from {from} to {to}
      {timed && ` (${duration(length)})`}.{" "}
      <button type="button" class="link" onClick={() => session.select(null)}>
        Clear selection
      </button>
    </p>
  );
}

export function Kernels({ session }: { session: Session }) {
  const { trace, model, search } = session;
  const { selection } = session.state;
  const rows = useMemo(() => byKernel(trace, selection), [session.revision, selection]);
  const placeOf = ({ longest }: KernelTotal) => trace.places.of(describe(model, longest).origin);
  const ifTimed = (value: (row: KernelTotal) => number) => (row: KernelTotal) =>
    row.timed ? value(row) : undefined;
  const known = figureColumns(trace, rows);
  // They are not sums, so the browser cannot work them out for a selection.
  const figures = selection ? [] : known;
  const crowded = (width: 1000 | 1200) => (figures.length ? width : undefined);
  const columns: Column<KernelTotal>[] = [
    {
      title: "Kernel",
      value: (row) => trace.kernelName(row.kernel),
      cell: (row) => (
        <span class="kernel-name">
          <Swatch colour={session.palette.kernels[kernelHue(session, row.longest.row)]} />
          {trace.kernelName(row.kernel)}
        </span>
      ),
      wide: true,
    },
    { title: "Launches", value: (row) => row.launches, format: integer },
    { title: "GPU time", value: ifTimed((row) => row.gpuNs), format: duration, bar: true },
    {
      title: "Mean",
      value: ifTimed((row) => row.gpuNs / row.timed),
      format: duration,
      needs: crowded(1200),
    },
    {
      title: "Longest",
      value: ifTimed((row) => row.maxNs),
      format: duration,
      needs: crowded(1200),
    },
    ...figures,
    {
      title: "Longest from",
      value: (row) => placeOf(row)?.label,
      cell: (row) => placeOf(row) && <PlaceName session={session} place={placeOf(row)} />,
      needs: crowded(1000),
    },
  ];
  return (
    <>
      <Scope session={session} rows={rows} />
      <Table
        rows={rows}
        columns={trace.frame("stacks").length ? columns : columns.slice(0, -1)}
        sortBy="GPU time"
        matches={search && ((row) => search.matchesKernel(row.kernel))}
        onPick={(row) => session.pick(row.longest)}
      />
      {selection && known.length > 0 && (
        <p class="scope">
          Clear the selection to see how each kernel uses the GPU, which is known only for the whole
          trace.
        </p>
      )}
    </>
  );
}

/** A line may hold memory at the peak that it allocated before the trace's first event. */
function withHolders(rows: LineTotal[], atPeak?: Map<number, number>): LineTotal[] {
  const listed = new Set(rows.map(({ place }) => place));
  const none = { launches: 0, gpuNs: 0, copyBytes: 0, hostNs: 0, waitNs: 0, compileNs: 0 };
  const holders = [...(atPeak?.keys() ?? [])].filter((place) => !listed.has(place));
  return [...rows, ...holders.map((place) => ({ ...none, place, allocatedBytes: 0 }))];
}

export function Lines({ session }: { session: Session }) {
  const { trace, stressed } = session;
  const { selection } = session.state;
  const atPeak = useMemo(
    () => (selection ? undefined : bytesAtPeak(session.model)),
    [session.revision, selection],
  );
  const rows = useMemo(
    () => withHolders(byLine(trace, selection), atPeak),
    [session.revision, selection],
  );
  const placeOf = (row: LineTotal) => trace.places.byId(row.place);
  const fullest = session.model.fullest?.space;
  const peak: Column<LineTotal> = {
    title: fullest?.owners && fullest.gpu ? `At the peak of ${fullest.gpu.name}` : "At the peak",
    value: (row) => atPeak?.get(row.place) ?? 0,
    spare: rows.some((row) => row.gpuNs || row.hostNs),
    format: bytes,
    bar: true,
  };
  const figures: Column<LineTotal>[] = [
    { title: "Launches", value: (row) => row.launches, format: integer },
    { title: "GPU time", value: (row) => row.gpuNs, format: duration, bar: true },
    { title: "Host time", value: (row) => row.hostNs, format: duration, bar: true },
    { title: "Host wait", value: (row) => row.waitNs, format: duration, bar: true },
    { title: "Compiling", value: (row) => row.compileNs, format: duration },
    { title: "Copied", value: (row) => row.copyBytes, format: bytes },
    { title: "Allocated", value: (row) => row.allocatedBytes, format: bytes, bar: true },
    peak,
  ];
  // A column that is all zeros may be one that this source cannot know.
  const known = figures.filter(({ value }) => rows.some(value));
  const total = ({ value }: Column<LineTotal>) =>
    rows.reduce((sum, row) => sum + Number(value(row)), 0);
  // Whichever of the GPU and the host took longer.
  const [sortBy] = known
    .filter(({ title }) => title.endsWith(" time"))
    .sort((a, b) => total(b) - total(a));
  const line: Column<LineTotal> = {
    title: "Line",
    value: (row) => placeOf(row)?.label ?? "unknown line",
    cell: (row) => placeOf(row) && <SourceLine session={session} place={placeOf(row)} />,
    wide: true,
  };
  return (
    <>
      <Scope session={session} rows={rows} />
      <Table
        key={known.length}
        rows={rows}
        columns={[line, ...known]}
        sortBy={(sortBy ?? (known.includes(peak) ? peak : known.find(({ bar }) => bar)))?.title}
        matches={stressed && ((row) => stressed(placeOf(row)))}
        onPick={(row) => session.set({ query: placeOf(row)?.label ?? "" })}
      />
    </>
  );
}
