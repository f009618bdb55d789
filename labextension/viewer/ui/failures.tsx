/** Assertion sites with their source, and the suspects of a fatal fault. */

import { useState } from "preact/hooks";
import { entry } from "../data/arrays.ts";
import { assertionSite, streamName } from "../data/lanes.ts";
import type { Assertion, Fault } from "../data/rows.ts";
import { failureFacts, titleOf } from "../describe.ts";
import { failureOf } from "../evidence.ts";
import type { Session } from "../session.ts";
import { mix } from "../theme.ts";
import { count, integer } from "../units.ts";
import { Facts, SourceLine, useFirst, ZoomButton } from "./parts.tsx";
import { Table } from "./table.tsx";

export function Failures({ session }: { session: Session }) {
  const { assertions, faults } = session.trace.rows;
  const sites = new Map<string, number[]>();
  for (const [row, assertion] of assertions.entries()) {
    const key = [assertion.filename, assertionSite(assertion), assertion.assertion_msg].join("\n");
    entry(sites, key, () => []).push(row);
  }
  const { finding } = session.state;
  const blamed = finding?.kind === "assertion" ? failureOf(session.trace, finding)?.row : undefined;
  const isBlamed = (rows: number[]) => rows.includes(blamed ?? -1);
  // An open finding's site comes first, so that it is in sight.
  const ordered = [...sites.values()].sort((a, b) => Number(isBlamed(b)) - Number(isBlamed(a)));
  const [shown, more] = useFirst(ordered, 3, 10);
  return (
    <>
      {faults.length > 0 && <Suspects session={session} faults={faults} />}
      {shown.map((rows) => (
        <Site key={rows[0]} session={session} rows={rows} isBlamed={isBlamed(rows)} />
      ))}
      {more}
    </>
  );
}

/** One site's failures. It shows the one that is picked, or else the one that was turned to. */
function Site({
  session,
  rows,
  isBlamed,
}: {
  session: Session;
  rows: number[];
  isBlamed: boolean;
}) {
  const { trace, model, state } = session;
  const picked = state.item?.frame === "assertions" ? rows.indexOf(state.item.row) : -1;
  const [turnedTo, setTurnedTo] = useState(0);
  const at = picked >= 0 ? picked : Math.min(turnedTo, rows.length - 1);
  const item = { frame: "assertions", row: rows[at] };
  const turn = (label: string, sign: string, to: number) => (
    <button
      type="button"
      aria-label={label}
      disabled={to < 0 || to >= rows.length}
      onClick={() => {
        setTurnedTo(to);
        if (picked >= 0) session.set({ item: { ...item, row: rows[to] } });
      }}
    >
      {sign}
    </button>
  );
  const assertion = trace.rows.assertions[item.row];
  const firstLine = assertion.source_line ?? 1;
  const which = `failure ${integer(at + 1)} of ${integer(rows.length)} at this site`;
  return (
    <section class={`card failure ${isBlamed ? "blamed" : ""}`} aria-label="Failed assertion">
      <div class="card-head">
        <b class="name">{titleOf(trace, item)}</b>
        {rows.length > 1 && (
          <>
            <span class="muted">{which}</span>
            {turn("Previous failure", "‹", at - 1)}
            {turn("Next failure", "›", at + 1)}
          </>
        )}
        <ZoomButton session={session} span={model.lanes.culprits.spanOf(assertion)} />
      </div>
      <Facts facts={failureFacts(trace, assertion)} />
      <div class="columns">
        <div>
          {assertion.source && (
            <pre class="listing">
              {assertion.source
                .trimEnd()
                .split("\n")
                .map((text, index) => (
                  <div
                    key={index}
                    class={firstLine + index === assertion.line_number ? "guilty" : ""}
                  >
                    <span>{firstLine + index}</span>
                    {text}
                  </div>
                ))}
            </pre>
          )}
          <SourceLine session={session} place={trace.places.of(assertion)} />
        </div>
        <GridMap session={session} assertion={assertion} />
      </div>
    </section>
  );
}

function GridMap({ session, assertion }: { session: Session; assertion: Assertion }) {
  const { grid_map: cells, grid = [] } = assertion;
  if (!cells || cells.length < 2) return null;
  const columns = assertion.grid_map_columns || cells.length;
  const rows = Math.ceil(cells.length / columns);
  const [gridX = columns, gridY = 1, gridZ = 1] = grid;
  const { failure, reserved } = session.palette;
  const most = Math.max(...cells);
  const part = (index: number, parts: number, blocks: number) => {
    const [low, high] = [
      Math.ceil((index * blocks) / parts),
      Math.ceil(((index + 1) * blocks) / parts) - 1,
    ];
    return high > low ? `${integer(low)} to ${integer(high)}` : integer(low);
  };
  const where = (cell: number) =>
    `blockIdx.x ${part(cell % columns, columns, gridX)}` +
    (rows > 1 ? `, row ${part(Math.floor(cell / columns), rows, gridY * gridZ)}` : "");
  return (
    <figure class="grid-map">
      <figcaption class="muted">
        Where threads failed, in a grid of {grid.map(integer).join(" × ")}
      </figcaption>
      <div
        style={{
          gridTemplateColumns: `repeat(${columns}, 1fr)`,
          height: `${Math.min(24 + rows * 8, 140)}px`,
        }}
      >
        {cells.map((failed, cell) => (
          <i
            key={cell}
            title={`${where(cell)}: ${count(failed, "thread")}`}
            style={{
              background: failed ? mix(failure, reserved, 0.4 + (0.6 * failed) / most) : reserved,
            }}
          />
        ))}
      </div>
      <p class="muted ends">
        <span>0</span>
        <span>
          blockIdx.x{rows > 1 && (gridZ > 1 ? " across, y and z down" : " across, y down")}
        </span>
        <span>{integer(gridX - 1)}</span>
      </p>
    </figure>
  );
}

function Suspects({ session, faults }: { session: Session; faults: Fault[] }) {
  const { trace } = session;
  const certain = faults.length === 1 && faults[0].certain;
  return (
    <section
      class={`card failure ${session.state.finding?.kind === "fatal_fault" ? "blamed" : ""}`}
      aria-label="Fatal fault"
    >
      <div class="card-head">
        <b class="name">Fatal fault: {faults[0].error ?? "unknown error"}</b>
        <span class="muted">
          {certain ? "caused by this launch" : count(faults.length, "suspect")}
        </span>
      </div>
      <Table
        rows={faults}
        onPick={(fault) => session.pick({ frame: "faults", row: faults.indexOf(fault) })}
        columns={[
          { title: "Kernel", value: (fault) => trace.kernelName(fault.kernel), wide: true },
          {
            title: "Launched at",
            value: (fault) => trace.places.of(fault)?.label,
            cell: (fault) => <SourceLine session={session} place={trace.places.of(fault)} />,
            wide: true,
          },
          { title: "Stream", value: (fault) => streamName(trace, fault.stream, fault.process) },
          { title: "Generation", value: (fault) => fault.generation, format: String },
        ]}
      />
    </section>
  );
}
