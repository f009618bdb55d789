/** The line under each recorded cell, and the figures in its margin. */

import type { Cell } from "@jupyterlab/cells";
import { NotebookActions, type NotebookPanel } from "@jupyterlab/notebook";
import { type PanelLayout, Widget } from "@lumino/widgets";
import { bytes, duration, words } from "../viewer/units.ts";
import { latestByCell, type MarginSetting, updateMargin } from "./cell-margins.ts";
import { button, element } from "./dom.ts";
import type { Jump } from "./jump.ts";
import type { CellRun, Link, Warning } from "./link.ts";

const MOST_WARNINGS = 4;

export function showCellLines(
  notebook: NotebookPanel,
  link: Link,
  jump: Jump,
  margin: MarginSetting,
): void {
  const lines = new WeakMap<Cell, { widget: Widget; drawn: string }>();
  /** Runs whose cell has been run again. A late figure for one must not bring its line back. */
  const outdated = new Set<string>();

  const update = (cell: Cell) => {
    const run = link.runs.get(cell.model.id);
    const shown = run && !outdated.has(run.start_ns) && cell.model.type === "code" ? run : null;
    const drawn = JSON.stringify(shown);
    if (drawn === (lines.get(cell)?.drawn ?? "null")) return;
    lines.get(cell)?.widget.dispose();
    lines.delete(cell);
    if (!shown) return;
    const widget = new Widget({ node: line(shown, jump) });
    lines.set(cell, { widget, drawn });
    // A cell that is scrolled far away has no layout of its own yet.
    cell.ready.then(() => {
      if (!widget.isDisposed && !cell.isDisposed) (cell.layout as PanelLayout).addWidget(widget);
    });
  };
  const updateAll = () => {
    const runs = [...link.runs.values()].filter((run) => !outdated.has(run.start_ns));
    const latest = latestByCell(margin.isOn ? runs : []);
    for (const cell of notebook.content.widgets) {
      update(cell);
      if (cell.model.type === "code") updateMargin(cell, latest.get(cell.model.id) ?? null);
    }
  };
  const outdate = (_: unknown, { cell }: { cell: Cell }) => {
    const run = notebook.content.widgets.includes(cell) && link.runs.get(cell.model.id);
    if (!run) return;
    outdated.add(run.start_ns);
    updateAll();
  };

  const unsubscribe = link.subscribe(updateAll);
  // Moving a cell makes a new widget for it.
  notebook.model?.cells.changed.connect(() => queueMicrotask(updateAll));
  NotebookActions.executionScheduled.connect(outdate);
  margin.changed.connect(updateAll);
  notebook.disposed.connect(() => {
    margin.changed.disconnect(updateAll);
    unsubscribe();
    NotebookActions.executionScheduled.disconnect(outdate);
  });
  updateAll();
}

function line(run: CellRun, jump: Jump): HTMLElement {
  const { peak_used_bytes: used, peak_host_bytes: host, gpu_ns, warnings } = run;
  const more = warnings.length - MOST_WARNINGS;
  const unfollowed = run.peak_unfollowed_bytes;
  const figures = [
    used !== null && (used > 0 || !unfollowed) && `peak ${bytes(used)} on the GPU`,
    unfollowed && `peak ${bytes(unfollowed)} in allocators that are not followed`,
    host !== null && `peak ${bytes(host)} in ${run.host_libraries}`,
    gpu_ns !== null && `GPU time ${gpu_ns ? duration(gpu_ns) : "0"}`,
  ];
  const remarks = [
    more > 0 && `and ${more} more`,
    !run.judged_whole && "only its last events were searched for warnings",
    run.failed_rules.length > 0 &&
      `cudaviz failed while looking for: ${run.failed_rules.map(words).join(", ")}`,
  ];
  return element(
    "div",
    "cudaviz-cell-line",
    element("span", "", figures.filter(Boolean).join(" · ")),
    ...warnings.slice(0, MOST_WARNINGS).map((warning) => chip(warning, jump)),
    element("span", "", remarks.filter(Boolean).join(" · ")),
  );
}

function chip({ kind, severity, message, fix, place }: Warning, jump: Jump): HTMLElement {
  const label = `${severity}: ${words(kind)}${place ? ` at ${place.label}` : ""}`;
  const className = `cudaviz-chip cudaviz-${severity}`;
  const made =
    place && jump.can(place)
      ? button(className, label, () => jump.to(place))
      : element("span", className, label);
  made.title = `${message}\n\n${fix}`;
  return made;
}
