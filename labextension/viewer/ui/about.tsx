import type { Trace } from "../data/trace.ts";
import type { Fact } from "../describe.ts";
import type { Session } from "../session.ts";
import { bytes, duration } from "../units.ts";
import { Facts } from "./parts.tsx";

export function About({ session }: { session: Session }) {
  return <Facts facts={aboutFacts(session.trace)} />;
}

/** The GPUs, versions and processes behind a trace. */
export function aboutFacts({ info, rows }: Trace): Fact[] {
  const joined = (...parts: unknown[]) => parts.filter(Boolean).join(", ");
  const processes = new Map(rows.processes.map((process) => [process.id, process]));
  return [
    ...info.devices.map(
      ({ name, total_bytes }, index): Fact => [
        info.devices.length > 1 ? `GPU ${index}` : "GPU",
        joined(name ?? "unknown", total_bytes && bytes(total_bytes)),
      ],
    ),
    ...Object.entries(info.versions),
    ...(processes.size > 1 ? [...processes.values()] : []).map(
      (process): Fact => [
        process.name ?? `process ${process.id}`,
        joined(
          process.host ?? "unknown host",
          process.clock_error_ns && `clock within ${duration(process.clock_error_ns)}`,
          process.complete === false && "ended early",
        ),
      ],
    ),
  ];
}
