/** The tables and maps under the time views. Only the open one is worked out. */

import type { ComponentType } from "preact";
import type { Session } from "../session.ts";
import { About } from "./about.tsx";
import { AddressMap } from "./address-map.tsx";
import { FlameGraph } from "./flame-graph.tsx";
import { Holders, Ledger } from "./holdings.tsx";
import { KernelLines } from "./kernel-lines.tsx";
import { atMoment, BlockTable } from "./live-blocks.tsx";
import { hasSource, Source } from "./source.tsx";
import { TimeGraph } from "./time-graph.tsx";
import { Kernels, Lines } from "./totals.tsx";

interface Tab {
  key: string;
  title: string;
  Panel: ComponentType<{ session: Session }>;
  offered(session: Session): unknown;
}

const hasBlocks = (session: Session) => session.memory?.used.highest;
const TABS: Tab[] = [
  { key: "source", title: "Source", Panel: Source, offered: hasSource },
  {
    key: "kernels",
    title: "Kernels",
    Panel: Kernels,
    offered: (s) => s.trace.frame("launches").length,
  },
  {
    key: "kernel lines",
    title: "Kernel lines",
    Panel: KernelLines,
    offered: (s) => s.trace.listings.length,
  },
  { key: "lines", title: "Lines", Panel: Lines, offered: (s) => !s.trace.empty },
  { key: "time", title: "Time", Panel: TimeGraph, offered: (s) => s.trace.headline },
  { key: "blocks", title: "Live blocks", Panel: atMoment(BlockTable), offered: hasBlocks },
  { key: "flame", title: "Flame graph", Panel: atMoment(FlameGraph), offered: hasBlocks },
  {
    key: "addresses",
    title: "Address map",
    Panel: atMoment(AddressMap),
    offered: (s) => s.memory?.reserved.highest,
  },
  { key: "holders", title: "Holders", Panel: Holders, offered: (s) => s.trace.rows.holders.length },
  { key: "ledger", title: "Ledger", Panel: Ledger, offered: (s) => s.trace.rows.ledger.length },
  { key: "about", title: "About", Panel: About, offered: () => true },
];

export function Tabs({ session }: { session: Session }) {
  const tabs = TABS.filter((tab) => tab.offered(session));
  if (tabs.length === 1 && session.receiver.live) return null;
  const open = tabs.find((tab) => tab.key === session.state.tab) ?? tabs[0];
  return (
    <section class="tabs">
      <div role="tablist">
        {tabs.map(({ key, title }) => (
          <button
            key={key}
            type="button"
            role="tab"
            aria-selected={key === open.key}
            onClick={() => session.set({ tab: key })}
          >
            {title}
          </button>
        ))}
      </div>
      <div role="tabpanel" aria-label={open.title}>
        <open.Panel session={session} />
      </div>
    </section>
  );
}
