/** What is live at the peak, or at the moment that the user clicked. */

import type { ComponentType } from "preact";
import { useMemo, useState } from "preact/hooks";
import { type Block, Lifetimes } from "../data/blocks.ts";
import type { Memory } from "../data/model.ts";
import { SMALLEST_OPERAND } from "../data/schema.generated.ts";
import { lastUses } from "../data/uses.ts";
import type { Session } from "../session.ts";
import { address, bytes, count, duration, moment } from "../units.ts";
import { BlockUses } from "./arrays.tsx";
import { Stack } from "./details.tsx";
import { holderColour, holderName, PlaceName, SourceLine, Swatch } from "./parts.tsx";
import { type Column, Table } from "./table.tsx";

export interface MomentProps {
  session: Session;
  memory: Memory;
  /** How many allocator rows have happened. */
  rows: number;
  blocks: Block[];
}

/** A panel that says which moment it shows, and gives that moment's blocks to `View`. */
export function atMoment(View: ComponentType<MomentProps>) {
  return ({ session }: { session: Session }) => {
    const { trace, memory, state } = session;
    const paired = trace.interpreted("allocator");
    const wanted = state.moment ?? memory?.used.rowsAtPeak ?? 0;
    const rows = Math.min(wanted, paired);
    const blocks = useMemo(
      () => (memory ? new Lifetimes(trace, "blocks").liveAfter(rows, memory.space) : []),
      [memory, rows],
    );
    if (!memory) return null;
    const time = rows ? trace.frame("allocator").wide("time_ns")[rows - 1] : trace.extent[0];
    const when = moment(time, (trace.extent[1] - trace.extent[0]) / 10_000, trace.timed);
    const size = blocks.reduce((sum, block) => sum + block.bytes, 0);
    const goTo = (label: string, to: number | null) =>
      state.moment !== to && (
        <button type="button" class="link" onClick={() => session.set({ moment: to })}>
          {label}
        </button>
      );
    const refusal = memory.refusals.at(-1)?.time_ns;
    return (
      <>
        <p class="scope">
          {rows < wanted && "Later blocks come by the end of the cell. "}
          {state.moment === null && rows === wanted ? `At the peak (${when})` : `At ${when}`}
          {memory.space.owners && memory.space.gpu && ` on ${memory.space.gpu.name}`}: {bytes(size)}{" "}
          in {count(blocks.length, "block")}. Click the memory chart for another moment.{" "}
          {goTo("Peak", null)}
          {goTo("End", paired)}
          {refusal !== undefined &&
            trace.timed &&
            goTo("Out of memory", trace.allocatorRowsUntil(refusal))}
        </p>
        <View session={session} memory={memory} rows={rows} blocks={blocks} />
      </>
    );
  };
}

export function BlockTable({ session, blocks }: MomentProps) {
  const { trace, stressed } = session;
  const [picked, setPicked] = useState<Block>();
  const placeOf = ({ place }: Block) => trace.places.byId(place);
  const when = (time: number) =>
    time < 0 ? `${duration(-time)} before` : moment(time, Math.max(time / 1000, 1), trace.timed);
  const lifetime = ({ allocated, freed }: Block) =>
    freed === undefined
      ? Infinity
      : allocated === undefined || !trace.timed
        ? undefined
        : freed - allocated;
  const stacks = useMemo(() => lastUses(trace, new Set(blocks.map(({ row }) => row))), [blocks]);
  const lastUse = ({ row, bytes: size, earlierUse }: Block) =>
    size < SMALLEST_OPERAND
      ? undefined
      : trace.places.of({ stack_id: stacks.get(row) ?? earlierUse?.stack });
  const hasArrays = blocks.some(({ contents }) => contents);
  const ifKnown = (column: Column<Block>) => (blocks.some(column.value) ? [column] : []);
  const columns: Column<Block>[] = [
    {
      title: "Allocated by",
      value: (block) => holderName(session, block.place),
      cell: (block) => (
        <div class="with-swatch">
          <Swatch colour={holderColour(session, block.place)} />
          {block.place < 0 ? (
            holderName(session, block.place)
          ) : (
            <SourceLine session={session} place={placeOf(block)} />
          )}
        </div>
      ),
      wide: true,
    },
    ...ifKnown({ title: "Array", value: (block) => block.contents }),
    { title: "Size", value: (block) => block.bytes, format: bytes, bar: true },
    { title: "Allocated", value: (block) => block.allocated, format: when, spare: hasArrays },
    {
      title: "Lived",
      value: lifetime,
      spare: hasArrays,
      format: (ns) => (ns === Infinity ? "to the end" : duration(ns)),
    },
    ...ifKnown({
      title: "Last used",
      value: (block) => lastUse(block)?.label,
      cell: (block) => lastUse(block) && <PlaceName session={session} place={lastUse(block)} />,
    }),
    { title: "Pool", value: (block) => block.pool, spare: hasArrays },
  ];
  // With the arrays' columns there is no room for it, and the picked block shows it.
  if (!blocks.some(lastUse))
    columns.push({ title: "Address", value: (block) => block.addr, format: address });
  return (
    <>
      <Table<Block>
        rows={blocks}
        columns={columns}
        sortBy="Size"
        matches={stressed && ((block) => stressed(placeOf(block)))}
        onPick={(block) => {
          setPicked(block);
          session.seek("block");
        }}
      />
      {picked && blocks.includes(picked) && (
        <section class="card picked-block" aria-label="Block">
          <b>
            {[picked.contents, bytes(picked.bytes), picked.addr && address(picked.addr)]
              .filter(Boolean)
              .join(" · ")}
          </b>
          <BlockUses session={session} block={picked} />
          {picked.stack !== undefined && (
            <Stack key={picked.stack} session={session} id={picked.stack} />
          )}
        </section>
      )}
    </>
  );
}
