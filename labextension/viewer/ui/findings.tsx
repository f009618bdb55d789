import type { Finding } from "../data/rows.ts";
import { evidenceOf } from "../describe.ts";
import type { Session } from "../session.ts";
import { bytes, count, duration, integer, kindTitle } from "../units.ts";
import { Prose, SourceLine, useFirst } from "./parts.tsx";

/** The tab that shows a finding's evidence, at the moment when that evidence ends. */
const MEMORY_EVIDENCE: Partial<Record<string, string>> = {
  leak: "blocks",
  temporaries: "blocks",
  stale_array: "blocks",
  oom_fragmentation: "addresses",
  split_segment: "addresses",
  stream_cache: "addresses",
};

/** Where no lines were sampled, the first tab opens instead, which is that of the kernels. */
const KERNEL_EVIDENCE: Record<string, string> = {
  small_grid: "kernels",
  slow_kernel: "kernel lines",
};

export function Findings({ session }: { session: Session }) {
  const { trace, receiver } = session;
  const { findings } = trace.rows;
  const remarks = findings.filter(({ actionable }) => actionable === false);
  const [shown, more] = useFirst(
    findings.filter(({ actionable }) => actionable !== false),
    3,
  );
  const { sentence, allClear } = trace.verdict;
  const verdict = !shown.length && !trace.empty && !receiver.live && sentence && (
    <p class={`no-findings ${allClear ? "all-clear" : ""}`}>{sentence}</p>
  );
  if (!findings.length) return verdict || null;
  const rows = (chosen: Finding[]) =>
    chosen.map((finding, index) => <FindingRow key={index} session={session} finding={finding} />);
  return (
    <section class="findings" aria-label="Findings">
      {verdict}
      {rows(shown)}
      {more}
      {remarks.length > 0 && (
        <details class="remarks">
          <summary>{count(remarks.length, "remark needs", "remarks need")} no fix</summary>
          <div class="findings">{rows(remarks)}</div>
        </details>
      )}
    </section>
  );
}

export function FindingRow({ session, finding }: { session: Session; finding: Finding }) {
  const open = session.state.finding === finding;
  const place = session.trace.places.of(finding);
  const toggle = () => {
    session.set({ finding: open ? null : finding });
    if (open) return;
    session.showGpu(finding.owners ?? []);
    const span = evidenceOf(session.model, finding);
    if (span) session.reveal(span);
    const tab = MEMORY_EVIDENCE[finding.kind] ?? (finding.kind.startsWith("oom_") && "blocks");
    const moment = session.trace.allocatorRowsUntil(span?.[1] ?? Number.POSITIVE_INFINITY);
    if (tab) session.set({ tab, moment });
    else if (finding.kind in KERNEL_EVIDENCE) session.set({ tab: KERNEL_EVIDENCE[finding.kind] });
  };
  const { saves_ns: time, saves_bytes: size } = finding;
  const gains = [time && duration(time), size && bytes(size)].filter(Boolean);
  const cost = [
    !size && finding.bytes && bytes(finding.bytes),
    gains.length
      ? `saves about ${gains.join(" and ")}`
      : finding.duration_ns && duration(finding.duration_ns),
    (finding.occurrences ?? 1) > 1 && `${integer(finding.occurrences ?? 1)}×`,
  ];
  return (
    <div class={`finding ${finding.severity} ${open ? "open" : ""}`}>
      <button type="button" aria-expanded={open} onClick={toggle}>
        <span class="heading">
          <span class="severity">{finding.severity}</span>
          <b>{kindTitle(finding.kind)}</b>
          {place && <span class="place">{place.label}</span>}
          <span class="cost">{cost.filter(Boolean).join(" · ")}</span>
        </span>
        <span class="message">
          <Prose text={finding.message} />
        </span>
      </button>
      {open && (
        <div class="evidence">
          {place && (place.source || session.options.jump?.can(place)) && (
            <SourceLine session={session} place={place} />
          )}
          <p>
            <b>Fix</b> <Prose text={finding.fix} />
          </p>
        </div>
      )}
    </div>
  );
}
