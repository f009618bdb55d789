/** What `cudaviz.holders()` and `cudaviz.ledger()` said when the trace was taken. */

import { entry } from "../data/arrays.ts";
import { contents } from "../data/blocks.ts";
import type { LedgerPart, Rows } from "../data/rows.ts";
import type { Session } from "../session.ts";
import { bytes, percent, words } from "../units.ts";
import { PlaceName, Prose, Swatch } from "./parts.tsx";
import { Table } from "./table.tsx";

function arrayOf({ shape = [], dtype, workspace }: Rows["holders"][number]) {
  return contents(`(${shape.join(", ")}${shape.length === 1 ? "," : ""})`, dtype, workspace);
}

export function Holders({ session }: { session: Session }) {
  const { rows, places } = session.trace;
  const arrays = {
    title: "Array",
    value: arrayOf,
    cell: (row: Rows["holders"][number]) => <span class="folds">{arrayOf(row)}</span>,
  };
  return (
    <>
      <p class="scope">What kept each block alive when the trace was taken.</p>
      <Table
        rows={rows.holders}
        sortBy="Size"
        columns={[
          {
            title: "Held by",
            value: (row) => row.path,
            cell: (row) => <code class="wraps">{row.path ?? "unknown"}</code>,
          },
          { title: "Kind", value: (row) => row.kind && words(row.kind) },
          ...(rows.holders.some(arrayOf) ? [arrays] : []),
          { title: "Size", value: (row) => row.bytes, format: bytes, bar: true },
          {
            title: "Allocated by",
            value: (row) => places.of(row)?.label,
            cell: (row) => <PlaceName session={session} place={places.of(row)} />,
          },
          {
            title: "To free it",
            value: (row) => row.fix,
            cell: (row) => (
              <span class="wraps">
                <Prose text={row.fix ?? ""} />
              </span>
            ),
            wide: true,
          },
        ]}
      />
    </>
  );
}

export function Ledger({ session }: { session: Session }) {
  const devices = new Map<number, LedgerPart[]>();
  for (const part of session.trace.rows.ledger)
    entry(devices, part.device ?? 0, () => []).push(part);
  return (
    <>
      {[...devices].map(([device, parts]) => (
        <DeviceLedger key={device} session={session} device={device} parts={parts} />
      ))}
    </>
  );
}

function DeviceLedger({
  session,
  device,
  parts: given,
}: {
  session: Session;
  device: number;
  parts: LedgerPart[];
}) {
  const { bands, rest, reserved } = session.palette;
  const parts = given.toSorted((a, b) => Number(a.part === "free") - Number(b.part === "free"));
  const total = parts.reduce((sum, part) => sum + (part.bytes ?? 0), 0);
  const taken = parts.filter(({ part, bytes }) => part !== "free" && bytes);
  const colour = (part: LedgerPart) =>
    part.part === "free" ? reserved : (bands[taken.indexOf(part)] ?? rest);
  return (
    <>
      <p class="scope">
        The {bytes(total)} of GPU {device}, when the trace was taken.
      </p>
      <div class="ledger">
        {parts
          .filter((part) => (part.bytes ?? 0) > 0)
          .map((part) => (
            <i
              key={part.part}
              title={`${words(part.part ?? "unknown")}: ${bytes(part.bytes ?? 0)}`}
              style={{ flexGrow: part.bytes, background: colour(part) }}
            />
          ))}
      </div>
      <Table
        rows={parts.filter((part) => part.bytes !== 0)}
        columns={[
          {
            title: "Part",
            value: (part) => part.part,
            cell: (part) => (
              <div class="with-swatch">
                <Swatch colour={colour(part)} />
                {words(part.part ?? "unknown")}
                {part.inferred && <span class="muted">(inferred)</span>}
              </div>
            ),
          },
          { title: "Size", value: (part) => part.bytes, format: bytes },
          { title: "Share", value: (part) => part.bytes, format: (size) => percent(size / total) },
          {
            title: "What it is",
            value: (part) => part.detail,
            cell: (part) => (
              <span class="wraps">
                <Prose text={part.detail ?? ""} />
              </span>
            ),
            wide: true,
          },
        ]}
      />
    </>
  );
}
