/** How a kernel uses the GPU, as columns of the Kernels tab and as facts of a launch. */

import type { KernelFigures } from "../data/kernels.ts";
import type { KernelTotal } from "../data/totals.ts";
import type { Trace } from "../data/trace.ts";
import type { Session } from "../session.ts";
import { bytes, integer, percent } from "../units.ts";
import type { Column } from "./table.tsx";

interface Figure {
  title: string;
  hint: string;
  value(figures: KernelFigures): number | undefined;
  format(value: number): string;
  /** What goes with the value, in smaller type. */
  remark(figures: KernelFigures): string | undefined;
  /** Whether a table keeps the remark beside the value, and not under it. */
  isOneLine?: boolean;
  spare?: boolean;
}

const FIGURES: Figure[] = [
  {
    title: "Occupancy",
    hint: "The share of a multiprocessor's threads that the kernel can fill, in its costliest launch shape",
    value: (figures) => figures.occupancy,
    format: percent,
    remark: ({ occupancy_limit: limit }) => limit && `limit: ${limit}`,
  },
  {
    title: "Multiprocessors",
    hint: "How many of the GPU's multiprocessors the kernel's grid has blocks for",
    value: (figures) => figures.multiprocessors_used,
    format: integer,
    remark: ({ multiprocessors: all }) => (all ? `of ${integer(all)}` : undefined),
    isOneLine: true,
  },
  {
    title: "Local memory",
    hint: "What each thread keeps in slow memory: spilled registers and local arrays",
    value: (figures) => figures.local_bytes,
    format: bytes,
    remark: ({ local_bytes: size }) => (size ? "a thread" : undefined),
    spare: true,
  },
  {
    title: "Bandwidth (estimate)",
    hint: "The sizes of the kernel's arrays over its time. Blank where that would mislead",
    value: (figures) => figures.bytes_per_s,
    format: (rate) => `≈ ${bytes(rate)}/s`,
    remark: ({ bandwidth_share: share }) =>
      share === undefined ? undefined : `${percent(share)} of the card's`,
  },
];

function Value({ figure, figures }: { figure: Figure; figures?: KernelFigures }) {
  const value = figures && figure.value(figures);
  if (!figures || value === undefined) return <>–</>;
  const remark = figure.remark(figures);
  return (
    <>
      {figure.format(value)}
      {remark && <span class={figure.isOneLine ? "muted" : "muted remark"}> {remark}</span>}
    </>
  );
}

/** Only those in which some kernel has something to show. */
export function figureColumns(trace: Trace, rows: KernelTotal[]): Column<KernelTotal>[] {
  const columns = FIGURES.map((figure): Column<KernelTotal> => {
    const value = ({ kernel }: KernelTotal) => {
      const figures = trace.figuresOf(kernel);
      return figures && figure.value(figures);
    };
    const cell = ({ kernel }: KernelTotal) => (
      <Value figure={figure} figures={trace.figuresOf(kernel)} />
    );
    const { title, hint, format, spare } = figure;
    return { title, hint, format, spare, value, cell };
  });
  return columns.filter(({ value }) => rows.some(value));
}

export function LaunchFigures({ session, row }: { session: Session; row: number }) {
  const { trace } = session;
  const kernel = trace.frame("launches").text("kernel", row);
  const figures = trace.figuresOf(kernel);
  const known = FIGURES.filter((figure) => figures && figure.value(figures) !== undefined);
  const isListed = trace.listings.some((one) => one.kernel === kernel && one.parts.length);
  const hasLines = isListed && !session.options.compact;
  if (!known.length && !hasLines) return null;
  const showLines = () => {
    session.set({ tab: "kernel lines", query: trace.kernelName(kernel) });
    session.seek("tabs");
  };
  return (
    <div class="of-kernel">
      <p class="scope">
        This kernel, in the whole trace.{" "}
        {hasLines && (
          <button type="button" class="link" onClick={showLines}>
            Show its lines
          </button>
        )}
      </p>
      <dl class="facts">
        {known.map((figure) => (
          <div key={figure.title} title={figure.hint}>
            <dt>{figure.title}</dt>
            <dd>
              <Value figure={figure} figures={figures} />
            </dd>
          </div>
        ))}
      </dl>
    </div>
  );
}
