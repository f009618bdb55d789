/** The arrays that a call was given, and the calls that were given a block. */

import { useMemo } from "preact/hooks";
import { type Block, Lifetimes } from "../data/blocks.ts";
import type { Item } from "../data/trace.ts";
import { operandsOf, type Use, usesOf } from "../data/uses.ts";
import { titleOf } from "../describe.ts";
import type { Session } from "../session.ts";
import { bytes, integer, moment } from "../units.ts";
import { holderName, SourceLine } from "./parts.tsx";
import { Table } from "./table.tsx";

const WITHOUT_A_CALL: Partial<Record<string, string>> = {
  capture: "captured in a graph",
  table: "its address was uploaded",
  address: "its address was read",
  ipc: "shared with another process",
  texture: "made a texture",
};

function Link({ session, item, text }: { session: Session; item: Item; text: string }) {
  return (
    <button type="button" class="link" onClick={() => session.pick(item)}>
      {text}
    </button>
  );
}

export function Operands({ session, item }: { session: Session; item: Item }) {
  const { trace } = session;
  const rows = useMemo(() => {
    const lifetimes = new Lifetimes(trace, "blocks");
    return operandsOf(trace, item).map((use) => ({ use, block: lifetimes.block(use.block) }));
  }, [trace, item]);
  if (!rows.length) return null;
  const role = ({ argument }: Use) =>
    item.frame === "copies" ? ["to", "from"][argument ?? -1] : argument?.toString();
  return (
    <Table<{ use: Use; block: Block }>
      rows={rows}
      columns={[
        { title: item.frame === "copies" ? "End" : "Argument", value: ({ use }) => role(use) },
        {
          title: "Array",
          value: ({ block }) => block.contents ?? "block",
          cell: ({ use, block }) => (
            <Link
              session={session}
              item={{ frame: "blocks", row: use.block }}
              text={block.contents ?? "block"}
            />
          ),
        },
        { title: "Size", value: ({ block }) => block.bytes, format: bytes },
        {
          title: "Made at",
          value: ({ block }) => holderName(session, block.place),
          cell: ({ block }) =>
            block.place >= 0 ? (
              <SourceLine session={session} place={trace.places.byId(block.place)} />
            ) : undefined,
          wide: true,
        },
      ]}
    />
  );
}

export function BlockUses({ session, block }: { session: Session; block: Block }) {
  const { trace } = session;
  const rows = useMemo((): ReturnType<typeof usesOf> => {
    const uses = usesOf(trace, block.row);
    const earlier = { block: block.row, kind: "", calls: Number.NaN, ...block.earlierUse };
    return uses.length || !block.earlierUse ? uses : [earlier];
  }, [trace, block.row]);
  if (!rows.length) return null;
  const placeOf = ({ stack }: Use) => trace.places.of({ stack_id: stack });
  const name = ({ call, kind }: Use) =>
    call ? titleOf(trace, call) : (WITHOUT_A_CALL[kind] ?? "a call that is not in the trace");
  return (
    <Table<(typeof rows)[number]>
      rows={rows}
      columns={[
        {
          title: "Used at, latest first",
          value: (use) => placeOf(use)?.label ?? "unknown line",
          cell: (use) => placeOf(use) && <SourceLine session={session} place={placeOf(use)} />,
          wide: true,
        },
        { title: "Calls", value: (use) => use.calls || undefined, format: integer },
        {
          title: "Last",
          value: (use) => use.time,
          format: (ns) => moment(ns, Math.max(ns / 1000, 1), true),
        },
        {
          title: "By",
          value: name,
          cell: (use) => use.call && <Link session={session} item={use.call} text={name(use)} />,
        },
      ]}
    />
  );
}
