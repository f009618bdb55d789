/** What this trace is, its key figures, and what it lacks. */

import { useMemo } from "preact/hooks";
import { keyFigures } from "../data/figures.ts";
import { SOURCE_NAMES } from "../data/schema.generated.ts";
import type { Session } from "../session.ts";
import { bytes, count, duration, integer, percent } from "../units.ts";
import { Prose } from "./parts.tsx";

export function Header({ session }: { session: Session }) {
  const { info, duration: length } = session.trace;
  const { live, replay } = session.receiver;
  const about = [
    info.title && SOURCE_NAMES[info.source],
    ...new Set(info.devices.map((device) => device.name)),
    length !== null && duration(length),
  ];
  return (
    <header>
      <h1>{info.title ?? SOURCE_NAMES[info.source] ?? "Trace"}</h1>
      {(live || replay) && (
        <span class={`status ${live ? "live" : ""}`}>{replay ? "Replay" : "Live"}</span>
      )}
      <span class="muted about">{about.filter(Boolean).join(" · ")}</span>
      <span class="brand">cudaviz</span>
    </header>
  );
}

type Tile = [label: string, value: string, detail?: string];

function tiles(session: Session): Tile[] {
  const figures = keyFigures(session.model);
  const { rows, hostLibraries, hasUnfollowed, summary } = session.trace;
  const end = session.receiver.live ? "now" : "at the end";
  const shown: Tile[] = [];
  const { peak_used_bytes: used, peak_reserved_bytes: reserved, peak_host_bytes: host } = figures;
  // Several GPUs have a tile each.
  const isOneGpu = session.trace.gpus.length < 2 && session.model.gpus().length < 2;
  if (used !== null && isOneGpu) {
    shown.push(["Peak used", bytes(used), `${bytes(figures.final_used_bytes ?? 0)} ${end}`]);
  }
  if (reserved !== null && isOneGpu) {
    const cached = session.model.gpus()[0]?.reserved.latest ?? 0;
    shown.push(["Peak reserved", bytes(reserved), `${bytes(cached)} ${end}`]);
  }
  if (hasUnfollowed && summary && isOneGpu) {
    const { peak_unfollowed_bytes: peak, final_unfollowed_bytes: final } = summary;
    shown.push(["Peak not followed", bytes(peak ?? 0), `${bytes(final ?? 0)} ${end}`]);
  }
  if (host !== null && (host || used === null)) {
    shown.push([
      `Peak in ${hostLibraries}`,
      bytes(host),
      `${bytes(figures.final_host_bytes ?? 0)} ${end}`,
    ]);
  }
  const { launches, kernel_ns, busy_ns, copies, copy_bytes } = figures;
  if (launches !== null) {
    shown.push([
      "Launches",
      integer(launches),
      kernel_ns === null ? "" : `${duration(kernel_ns)} in kernels`,
    ]);
    if (busy_ns !== null) {
      const share = summary?.busy_share ?? null;
      const ofTime = share === null ? "" : `${percent(share)} of the time`;
      shown.push([isOneGpu ? "GPU busy" : "Any GPU busy", duration(busy_ns), ofTime]);
    }
    if (copies)
      shown.push([
        "Copies",
        integer(copies),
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
  if (!shown.length) return null;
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
  return (
    <div class="notes">
      {session.trace.info.caveats.map(({ kind, sentence }) => (
        <p key={sentence} class={`note ${kind}`}>
          <Prose text={sentence} />
        </p>
      ))}
      {session.receiver.gap && (
        <p class="note lost">This page missed some events. They come by the end of the cell.</p>
      )}
    </div>
  );
}
