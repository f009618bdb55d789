/** The tables and maps under the time views. Only the open one is worked out. */

import type { ComponentType } from "preact";
import { useMemo } from "preact/hooks";
import {
  hasAddresses,
  hasBlocks,
  hasLines,
  hasStackedBlocks,
  hasTimeByStack,
} from "../data/contents.ts";
import type { Session } from "../session.ts";
import { About, aboutFacts } from "./about.tsx";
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
  { key: "lines", title: "Lines", Panel: Lines, offered: (s) => hasLines(s.trace) },
  { key: "time", title: "Time", Panel: TimeGraph, offered: (s) => hasTimeByStack(s.trace) },
  {
    key: "blocks",
    title: "Live blocks",
    Panel: atMoment(BlockTable),
    offered: (s) => hasBlocks(s.trace, s.memory),
  },
  {
    key: "flame",
    title: "Flame graph",
    Panel: atMoment(FlameGraph),
    offered: (s) => hasStackedBlocks(s.trace, s.memory),
  },
  {
    key: "addresses",
    title: "Address map",
    Panel: atMoment(AddressMap),
    offered: (s) => hasAddresses(s.trace, s.memory),
  },
  { key: "holders", title: "Holders", Panel: Holders, offered: (s) => s.trace.rows.holders.length },
  { key: "ledger", title: "Ledger", Panel: Ledger, offered: (s) => s.trace.rows.ledger.length },
  { key: "about", title: "About", Panel: About, offered: (s) => aboutFacts(s.trace).length },
];

const offers = new WeakMap<Session, { revision: number; space?: string; tabs: Tab[] }>();

/** The tabs that have something to show. Finding that out can take a scan, so a zoom never does. */
function offered(session: Session): Tab[] {
  const [{ revision }, space] = [session, session.memory?.space.key];
  const known = offers.get(session);
  if (known?.revision === revision && known.space === space) return known.tabs;
  const tabs = session.options.compact ? [] : TABS.filter((tab) => tab.offered(session));
  offers.set(session, { revision, space, tabs });
  return tabs;
}

export function firstOffered(session: Session, keys: (string | null)[]): Tab | undefined {
  const tabs = offered(session);
  return keys.map((key) => tabs.find((tab) => tab.key === key)).find(Boolean);
}

export function openTab(session: Session): Tab | undefined {
  return firstOffered(session, [session.state.tab, ...session.opening.tabs]) ?? offered(session)[0];
}

export function Tabs({ session }: { session: Session }) {
  const [tabs, open] = [offered(session), openTab(session)];
  // No panel depends on the zoom, and some go through every block when they are drawn.
  const { zoom: _, ...state } = session.state;
  const panel = useMemo(
    () => open && <open.Panel session={session} />,
    [open, session.revision, session.memory, ...Object.values(state)],
  );
  if (!open || (open.key === "about" && tabs.length === 1 && session.receiver.live)) return null;
  // A live view's answer can change, but not while the user is at work in this tab.
  const stay = () => session.state.tab === null && session.set({ tab: open.key });
  const choose = (tab: string) => {
    session.set({ tab });
    session.seek("remark");
  };
  return (
    <section class="tabs" onPointerDownCapture={stay}>
      <div role="tablist">
        {tabs.map(({ key, title }) => (
          <button
            key={key}
            type="button"
            role="tab"
            aria-selected={key === open.key}
            onClick={() => choose(key)}
          >
            {title}
          </button>
        ))}
      </div>
      <div role="tabpanel" aria-label={open.title}>
        {panel}
      </div>
    </section>
  );
}
