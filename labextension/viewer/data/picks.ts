/** What the user has picked, and finding it again when Python sends the whole trace anew. */

import { Lifetimes } from "./blocks.ts";
import { isFailure } from "./failures.ts";
import type { Finding } from "./rows.ts";
import type { Item, Trace } from "./trace.ts";

export interface Picks {
  item: Item | null;
  finding: Finding | null;
  /** How many allocator rows have happened at the chosen moment. Null is the peak. */
  moment: number | null;
}

/** Rows may have been sorted or dropped, so their numbers mean nothing in the new trace. */
export function carried({ item, finding, moment }: Picks, from: Trace, to: Trace): Picks {
  return {
    item: item && sameItem(item, from, to),
    finding: finding && sameFinding(finding, to),
    moment: moment === null ? null : sameMoment(moment, from, to),
  };
}

function sameFinding({ kind, file, line, device }: Finding, to: Trace): Finding | null {
  const same = (other: Finding) =>
    other.kind === kind && other.file === file && other.line === line && other.device === device;
  return to.rows.findings.find(same) ?? null;
}

function sameMoment(rows: number, from: Trace, to: Trace): number | null {
  if (!rows) return 0;
  const time = from.frame("allocator").value("time_ns", rows - 1) ?? 0;
  if (to.frame("allocator").value("time_ns", rows - 1) === time) return rows;
  return to.allocatorRowsUntil(time) || null;
}

function sameItem(item: Item, from: Trace, to: Trace): Item | null {
  // Failures are never dropped or sorted.
  if (isFailure(item.frame)) return to.rows[item.frame][item.row] ? item : null;
  if (item.frame === "blocks") {
    const made = (trace: Trace) => new Lifetimes(trace, "blocks").block(item.row).allocated;
    return item.row < to.frame("blocks").length && made(from) === made(to) ? item : null;
  }
  const [before, after] = [from.frame(item.frame), to.frame(item.frame)];
  const keys = ["launch_ns", "time_ns", "start_ns", "stream", "thread", "id"]
    .map((name) => ({ name, value: before.value(name, item.row) }))
    .filter(({ name, value }) => value !== undefined && after.has(name))
    .map(({ name, value }) => ({ column: after.wide(name), value }));
  for (let row = 0; keys.length && row < after.length; row++) {
    if (keys.every(({ column, value }) => column[row] === value)) return { ...item, row };
  }
  return null;
}
