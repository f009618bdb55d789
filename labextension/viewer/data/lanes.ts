/** Which lane each event is drawn in, and how the lanes are grouped. */

import { kindTitle } from "../units.ts";
import { entry } from "./arrays.ts";
import { Culprits, FAILURE_FRAMES, type FailureFrame } from "./failures.ts";
import { gpuName, processName } from "./gpus.ts";
import { rangeLanes } from "./ranges.ts";
import type { Assertion, Check, Failure } from "./rows.ts";
import type { Span, Trace } from "./trace.ts";
import { type Role, Track } from "./track.ts";

export interface Lane {
  label: string;
  /** A heading has no tracks. */
  heading?: boolean;
  tracks: Track[];
}

/** A stream on a device, or a thread. */
interface Owner {
  id: number;
  process: number;
  device: number;
  context: number;
  tracks: Map<string, Track>;
}

/** Where a failure is drawn. */
interface Mark {
  span?: Span;
  stream?: number;
}

type Placing = [frame: string, role: Role, start: string, end: string];

const ON_STREAMS: Placing[] = [
  ["launches", "work", "start_ns", "end_ns"],
  ["copies", "work", "start_ns", "end_ns"],
  ["graph_launches", "range", "start_ns", "end_ns"],
];
const ON_THREADS: Placing[] = [
  ["launches", "call", "launch_ns", "launch_ns"],
  ["graph_launches", "call", "launch_ns", "return_ns"],
  ["context_events", "call", "time_ns", "time_ns"],
  ["copies", "wait", "launch_ns", "return_ns"],
  ["syncs", "wait", "start_ns", "end_ns"],
  ["driver_calls", "wait", "start_ns", "end_ns"],
  ["compiles", "wait", "start_ns", "end_ns"],
  ["samples", "sample", "start_ns", "end_ns"],
];
/** With more streams than this, some are scrolled out of sight, so one lane shows them all. */
const STREAMS_IN_SIGHT = 8;

export class Lanes {
  readonly culprits: Culprits;
  readonly #trace: Trace;
  readonly #streams = new Map<number, Owner[]>();
  readonly #threads = new Map<number, Owner[]>();
  readonly #placed = new Map<Placing, number>();
  #lanes: Lane[] = [];
  #version = 0;

  constructor(trace: Trace) {
    this.#trace = trace;
    this.culprits = new Culprits(trace);
  }

  /** Every lane, from top to bottom. */
  all(): Lane[] {
    if (this.#version === this.#trace.version) return this.#lanes;
    this.#version = this.#trace.version;
    for (const placing of ON_STREAMS) this.#place(placing, this.#streams, "stream");
    for (const placing of ON_THREADS) this.#place(placing, this.#threads, "thread");
    this.culprits.update();

    const streams = [...this.#streams.values()].flat();
    const threads = [...this.#threads.values()].flat();
    const ranges = rangeLanes(this.#trace);
    const processes = new Set([...streams, ...threads].map((owner) => owner.process));
    for (const process of ranges.keys()) processes.add(process);
    this.#lanes = this.#failureLanes();
    for (const process of [...processes].sort((a, b) => a - b)) {
      const prefix = processes.size > 1 ? `${processName(this.#trace, process)} · ` : "";
      const own = (owner: Owner) => owner.process === process;
      const host = [...(ranges.get(process) ?? []), ...this.#threadLanes(threads.filter(own))];
      if (host.length) this.#lanes.push({ label: `${prefix}Host`, heading: true, tracks: [] });
      this.#lanes.push(...host, ...this.#deviceLanes(streams.filter(own), prefix));
    }
    return this.#lanes;
  }

  #place(placing: Placing, owners: Map<number, Owner[]>, by: "stream" | "thread"): void {
    const [name, role, start, end] = placing;
    const frame = this.#trace.frame(name);
    const from = this.#placed.get(placing) ?? 0;
    if (from === frame.length) return;
    this.#placed.set(placing, frame.length);
    const [starts, ids, processes] = [frame.wide(start), frame.wide(by), frame.small("process")];
    const devices = by === "stream" ? frame.small("device") : undefined;
    const makeTrack = () => new Track(name, role, () => [frame.wide(start), frame.wide(end)]);
    const recent: { owner: Owner; track: Track }[] = [];
    for (let row = from; row < frame.length; row++) {
      if (Number.isNaN(starts[row])) continue;
      const id = Number.isNaN(ids[row]) ? -1 : ids[row];
      const process = processes[row];
      const device = devices ? devices[row] : -1;
      let slot = recent[id & 63];
      if (slot?.owner.id !== id || slot.owner.process !== process || slot.owner.device !== device) {
        const namesakes = entry(owners, id, () => []);
        let owner = namesakes.find((other) => other.process === process && other.device === device);
        if (!owner) {
          const context = devices ? (frame.value("context", row) ?? -1) : -1;
          owner = { id, process, device, context, tracks: new Map() };
          namesakes.push(owner);
        }
        slot = { owner, track: entry(owner.tracks, name, makeTrack) };
        recent[id & 63] = slot;
      }
      slot.track.add(row);
    }
  }

  #threadLanes(threads: Owner[]): Lane[] {
    return threads.map(({ id, process, tracks }) => ({
      label: this.#trace.named("threads", id, process)?.name ?? (id < 0 ? "calls" : `thread ${id}`),
      tracks: [...tracks.values()],
    }));
  }

  #deviceLanes(streams: Owner[], prefix: string): Lane[] {
    const groups = new Map<string, Owner[]>();
    streams.sort((a, b) => a.device - b.device || a.context - b.context || a.id - b.id);
    for (const owner of streams)
      entry(groups, `${owner.device} ${owner.context}`, () => []).push(owner);
    return [...groups.values()].flatMap((members) => {
      const { device, context, process } = members[0];
      let label = `${prefix}GPU${device < 0 ? "" : ` ${device}`}`;
      const known = this.#trace.named("contexts", context, process);
      if (
        known?.name ||
        streams.some((other) => other.device === device && other.context !== context)
      ) {
        label += ` · ${known?.name ?? (known?.primary ? "primary context" : `context ${context}`)}`;
      }
      const lanes = members.flatMap((owner) => this.#streamLanes(owner));
      if (members.length > STREAMS_IN_SIGHT) {
        const tracks = lanes.flatMap((lane) => lane.tracks).filter(({ role }) => role !== "range");
        lanes.unshift({ label: `all ${members.length} streams`, tracks });
      }
      return [{ label, heading: true, tracks: [] }, ...lanes];
    });
  }

  #streamLanes({ id, process, tracks }: Owner): Lane[] {
    const graphs = tracks.get("graph_launches");
    const work = [...tracks.values()].filter((track) => track !== graphs);
    const ranHere = (failure: Failure, stream: number | undefined) =>
      stream === id && (failure.process ?? process) === process;
    const failed = this.#failureTracks(
      (frame, failure, stream) => frame !== "ooms" && ranHere(failure, stream),
    );
    const label = streamName(this.#trace, id, process);
    const lane = { label, tracks: [...work, ...failed] };
    return graphs ? [{ label: `${label}: graphs`, tracks: [graphs] }, lane] : [lane];
  }

  #failureLanes(): Lane[] {
    const labels = new Set<string>();
    const labelOf = (frame: FailureFrame, failure: Failure) =>
      [gpuName(this.#trace, failure), failureLabel(frame, failure)].filter(Boolean).join(": ");
    for (const frame of FAILURE_FRAMES) {
      for (const failure of this.#trace.rows[frame]) {
        if (matters(failure)) labels.add(labelOf(frame, failure));
      }
    }
    const lanes = [...labels].map((label) => ({
      label,
      tracks: this.#failureTracks((frame, failure) => labelOf(frame, failure) === label),
    }));
    return lanes.length ? [{ label: "Failures", heading: true, tracks: [] }, ...lanes] : [];
  }

  /** A race has two marks: one on each of its kernels. */
  #failureTracks(
    chosen: (frame: FailureFrame, failure: Failure, stream?: number) => boolean,
  ): Track[] {
    const { culprits } = this;
    const guilty = (failure: Failure): Mark => ({
      span: culprits.spanOf(failure),
      stream: failure.stream,
    });
    const rival = (failure: Failure): Mark => {
      const first = culprits.raceOf(failure)?.first;
      const stream = first && this.#trace.frame(first.frame).value("stream", first.row);
      return { span: culprits.ran(first), stream };
    };
    return FAILURE_FRAMES.flatMap((frame) => {
      const failures: Failure[] = this.#trace.rows[frame];
      return [guilty, rival].flatMap((markOf) => {
        const marks = failures.flatMap((failure, row) => {
          const { span, stream } = markOf(failure);
          return span && matters(failure) && chosen(frame, failure, stream) ? [{ row, span }] : [];
        });
        if (!marks.length) return [];
        const [starts, ends] = [
          new Float64Array(failures.length),
          new Float64Array(failures.length),
        ];
        const track = new Track(frame, "failure", () => [starts, ends]);
        for (const { row, span } of marks) {
          [starts[row], ends[row]] = span;
          track.add(row);
        }
        return [track];
      });
    });
  }
}

function matters(failure: Check): boolean {
  return failure.severity !== "info";
}

export function assertionSite({ function_name, filename, line_number }: Assertion): string {
  return `${function_name ?? filename ?? "kernel"} line ${line_number ?? "?"}`;
}

function failureLabel(frame: FailureFrame, failure: Assertion & Check): string {
  if (frame === "assertions") return assertionSite(failure);
  if (frame === "checks") return kindTitle(failure.kind ?? "check");
  return frame === "ooms" ? "out of memory" : "fatal fault";
}

export function streamName(trace: Trace, id: number | undefined, process = -1): string {
  if (id === undefined || id < 0) return "unknown stream";
  const stream = trace.named("streams", id, process);
  if (stream?.name) return stream.name;
  if (stream?.kind === "legacy") return "default stream";
  if (stream?.kind === "graph") return "graph branch";
  return stream?.kind === "per_thread" ? `per-thread stream ${id}` : `stream ${id}`;
}
