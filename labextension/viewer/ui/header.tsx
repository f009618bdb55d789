/** What the viewer opens on: what this is, its key figures, and what it lacks. */

import { useMemo } from "preact/hooks";
import { keyFigures } from "../data/figures.ts";
import { timeInCells } from "../data/ranges.ts";
import type { Trace } from "../data/trace.ts";
import type { Session } from "../session.ts";
import { bytes, count, duration, integer, percent } from "../units.ts";

const SOURCES: Partial<Record<string, string>> = {
  cupy: "CuPy recording",
  numpy: "NumPy recording",
  snapshot: "PyTorch memory snapshot",
  kineto: "PyTorch profiler trace",
  merged: "Merged recordings",
};

export function Header({ session }: { session: Session }) {
  const { info, extent, empty, timed } = session.trace;
  const { live, replay } = session.receiver;
  const about = [
    info.title && SOURCES[info.source],
    ...new Set(info.devices.map((device) => device.name)),
    timed && !empty && duration(extent[1] - extent[0]),
  ];
  return (
    <header>
      <h1>{info.title ?? SOURCES[info.source] ?? "Trace"}</h1>
      {(live || replay) && (
        <span class={`status ${live ? "live" : ""}`}>{replay ? "Replay" : "Live"}</span>
      )}
      <span class="muted about">{about.filter(Boolean).join(" · ")}</span>
      <span class="brand">cudaviz</span>
    </header>
  );
}

type Tile = [label: string, value: string, detail?: string];

/** In a notebook the time between cells is the user's own, and says nothing about the program. */
function busyShare(trace: Trace, busy: number): string {
  if (trace.info.dropped_events) return "";
  const inCells = timeInCells(trace);
  if (inCells >= busy && inCells > 0) return `${percent(busy / inCells)} of cell time`;
  return `${percent(Math.min(busy / (trace.extent[1] - trace.extent[0]), 1))} of the time`;
}

function tiles(session: Session): Tile[] {
  const figures = keyFigures(session.model);
  const { rows } = session.trace;
  const end = session.receiver.live ? "now" : "at the end";
  const shown: Tile[] = [];
  const { peak_used_bytes: used, peak_reserved_bytes: reserved, peak_host_bytes: host } = figures;
  if (used !== null) {
    shown.push(["Peak used", bytes(used), `${bytes(figures.final_used_bytes ?? 0)} ${end}`]);
  }
  if (reserved !== null) {
    const cached = session.model.memory("gpu")?.reserved.latest ?? 0;
    shown.push(["Peak reserved", bytes(reserved), `${bytes(cached)} ${end}`]);
  }
  if (host !== null && (host || used === null)) {
    shown.push(
      ["Peak in NumPy", bytes(host)],
      [`In NumPy ${end}`, bytes(figures.final_host_bytes ?? 0)],
    );
  }
  const { launches, kernel_ns, busy_ns, copies, copy_bytes } = figures;
  if (launches === null) {
    const events = session.trace.frame("allocator").length;
    shown.push(["Allocator events", integer(events)]);
  } else {
    shown.push([
      "Launches",
      integer(launches),
      kernel_ns === null ? "" : `${duration(kernel_ns)} in kernels`,
    ]);
    if (busy_ns !== null) {
      shown.push(["GPU busy", duration(busy_ns), busyShare(session.trace, busy_ns)]);
    }
    shown.push([
      "Copies",
      integer(copies ?? 0),
      copy_bytes === null ? "size unknown" : bytes(copy_bytes),
    ]);
  }
  if (rows.assertions.length) {
    const threads = rows.assertions.reduce((sum, row) => sum + (row.failed_threads ?? 0), 0);
    shown.push([
      "Failed assertions",
      integer(rows.assertions.length),
      threads ? count(threads, "thread") : "",
    ]);
  }
  return shown;
}

export function KeyFigures({ session }: { session: Session }) {
  const { trace, receiver } = session;
  const shown = useMemo(() => tiles(session), [trace, trace.version, receiver.live]);
  return (
    <dl class="figures">
      {shown.map(([label, value, detail]) => (
        <div key={label} class={label === "Failed assertions" ? "failed" : ""}>
          <dt>{label}</dt>
          <dd>{value}</dd>
          {detail && <dd class="muted">{detail}</dd>}
        </div>
      ))}
    </dl>
  );
}

export function Notes({ session }: { session: Session }) {
  const { info } = session.trace;
  const said = (pattern: RegExp) => info.notes.some((note) => pattern.test(note));
  // Nobody misses NumPy's arrays in a trace of a GPU.
  const { host_memory, ...lacks } = info.lacks;
  const notes = [
    ...Object.values(lacks),
    lacks.gpu_activity && lacks.device_memory && host_memory,
    ...info.notes,
    !info.complete && !said(/incomplete/i) && "This recording is incomplete: its end is missing.",
    info.dropped_events &&
      !said(/dropped|oldest/i) &&
      `${count(info.dropped_events, "early event")} went to keep within max_bytes. The key figures still count them.`,
    info.lost_events &&
      !said(/\blost\b/i) &&
      `${count(info.lost_events, "event")} never reached the recorder, and are in no figure.`,
    session.receiver.gap && "This page missed some events. They come by the end of the cell.",
  ];
  const text = [...new Set(notes.filter(Boolean))].join(" ");
  return text ? <p class="note">{text}</p> : null;
}
