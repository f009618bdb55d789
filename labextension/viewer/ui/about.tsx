import type { Fact } from "../describe.ts";
import type { Session } from "../session.ts";
import { bytes, duration } from "../units.ts";
import { Facts } from "./parts.tsx";

/** The GPUs, versions and processes behind a trace. */
export function About({ session }: { session: Session }) {
  const { info, rows } = session.trace;
  const joined = (...parts: unknown[]) => parts.filter(Boolean).join(", ");
  const processes = new Map(rows.processes.map((process) => [process.id, process]));
  const facts: Fact[] = [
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
  if (!facts.length) return <p class="scope">This trace names no GPU and no versions.</p>;
  return <Facts facts={facts} />;
}
