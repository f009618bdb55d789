import type { Session } from "../session.ts";
import { Account, PeakAccount } from "./account.tsx";
import { Details } from "./details.tsx";
import { Failures } from "./failures.tsx";
import { Findings } from "./findings.tsx";
import { GpuTiles } from "./gpu-tiles.tsx";
import { Header, KeyFigures, Notes } from "./header.tsx";
import { Tabs } from "./tabs.tsx";
import { Timeline } from "./timeline.tsx";

export function App({ session, ready }: { session: Session; ready: boolean }) {
  const { compact } = session.options;
  const { error } = session.receiver;
  return (
    <div class={`viewer ${session.state.theme} ${compact ? "compact" : ""}`}>
      {error && <p class="note error">{error}</p>}
      {ready ? <Body session={session} /> : !error && <p class="empty">Loading the trace…</p>}
    </div>
  );
}

function Body({ session }: { session: Session }) {
  const { trace, receiver, options } = session;
  return (
    <>
      <Header session={session} />
      {!trace.empty && <Account session={session} />}
      <PeakAccount session={session} />
      <Notes session={session} />
      <Findings session={session} />
      <GpuTiles session={session} />
      {trace.empty ? (
        <p class="empty">
          {receiver.live
            ? "Recording. Events show here as they happen."
            : "Nothing was recorded: no allocation, launch or copy."}
        </p>
      ) : (
        <Timeline session={session} />
      )}
      <Details session={session} />
      {!trace.empty && <KeyFigures session={session} />}
      {!options.compact && <Failures session={session} />}
      <Tabs session={session} />
    </>
  );
}
