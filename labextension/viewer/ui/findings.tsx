import { useMemo } from "preact/hooks";
import type { Finding } from "../data/rows.ts";
import { evidenceOf, failureOf } from "../evidence.ts";
import type { Session } from "../session.ts";
import { bytes, count, duration, gain, integer, kindTitle } from "../units.ts";
import { Related } from "./details.tsx";
import { Facts, Prose, SourceLine, useFirst } from "./parts.tsx";
import { firstOffered } from "./tabs.tsx";

const MOST_SHOWN = 3;

export function Findings({ session }: { session: Session }) {
  const { trace, receiver } = session;
  const { findings } = trace.rows;
  const remarks = findings.filter(({ actionable }) => actionable === false);
  // Beside a warning, what is only worth knowing waits for a click.
  const serious = findings.filter(({ severity }) => severity !== "info").length;
  const [shown, more] = useFirst(
    findings.filter(({ actionable }) => actionable !== false),
    Math.min(serious || 1, MOST_SHOWN),
  );
  const { sentence, allClear } = trace.verdict;
  const verdict = !shown.length && !trace.empty && !receiver.live && sentence && (
    <p class={`no-findings ${allClear ? "all-clear" : ""}`}>
      <Prose text={sentence} />
    </p>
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

interface RowProps {
  session: Session;
  finding: Finding;
}

function FindingRow({ session, finding }: RowProps) {
  const open = session.state.finding === finding;
  const place = session.trace.places.of(finding);
  const failure = open ? failureOf(session.trace, finding) : undefined;
  const toggle = () => {
    if (open) return session.set({ finding: null });
    session.showFinding(finding);
    const tab = firstOffered(session, evidenceOf(session.model, finding).tabs);
    if (tab) session.set({ tab: tab.key });
    session.seek("finding", "charts", "failure", "remark", "tabs");
  };
  const cost = [
    !finding.saves_bytes && finding.bytes && bytes(finding.bytes),
    gain(finding) ?? (finding.duration_ns && duration(finding.duration_ns)),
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
          {failure && (
            <Facts facts={[]}>
              <Related session={session} item={failure} />
            </Facts>
          )}
          <p>
            <b>Fix</b> <Prose text={finding.fix} />
          </p>
          <TabLink session={session} finding={finding} />
        </div>
      )}
    </div>
  );
}

/** In a low window the finding and its tab do not both fit. */
function TabLink({ session, finding }: RowProps) {
  const tabs = useMemo(() => evidenceOf(session.model, finding).tabs, [finding]);
  const tab = firstOffered(session, tabs);
  if (!tab) return null;
  const show = () => {
    session.showFinding(finding);
    session.set({ tab: tab.key });
    session.seek("remark", "tabs");
  };
  return (
    <button type="button" class="link more" onClick={show}>
      See it in {tab.title} ↓
    </button>
  );
}
