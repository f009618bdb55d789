/** Gives each cell's margin the figures of the latest run that reached it, unless they are off. */

import type { JupyterFrontEnd } from "@jupyterlab/application";
import type { ICommandPalette } from "@jupyterlab/apputils";
import type { Cell } from "@jupyterlab/cells";
import type { CodeMirrorEditor } from "@jupyterlab/codemirror";
import type { ISettingRegistry } from "@jupyterlab/settingregistry";
import { Signal } from "@lumino/signaling";
import type { CellRun } from "./link.ts";
import { type Ran, showInMargin } from "./margin.ts";

const [SETTING, COMMAND] = ["figuresInMargin", "cudaviz:toggle-margin"];

/** What cudaviz/frontends/lab/line_costs.py adds to a run. Later texts of a cell come later. */
export interface Margins {
  totals: Ran["totals"];
  cells: (Omit<Ran, "totals"> & { cell_id: string })[];
}

export class MarginSetting {
  readonly changed = new Signal<this, void>(this);
  #settings?: ISettingRegistry.ISettings;

  get isOn(): boolean {
    return this.#settings?.composite[SETTING] !== false;
  }

  use(settings: ISettingRegistry.ISettings, app: JupyterFrontEnd, palette: ICommandPalette | null) {
    this.#settings = settings;
    settings.changed.connect(() => this.changed.emit());
    this.changed.emit();
    app.commands.addCommand(COMMAND, {
      label: "cudaviz: Show Figures in the Margin",
      isToggled: () => this.isOn,
      execute: () => settings.set(SETTING, !this.isOn),
    });
    palette?.addItem({ command: COMMAND, category: "cudaviz" });
  }
}

/** A cell that defines a function shows the run that last called it, from whichever cell. */
export function latestByCell(runs: CellRun[]): Map<string, Ran | null> {
  const latest = new Map<string, Ran | null>();
  const inOrder = runs.toSorted((a, b) => Number(BigInt(a.start_ns) - BigInt(b.start_ns)));
  for (const { cell_id, margins } of inOrder) {
    latest.set(cell_id, null);
    if (!margins) continue;
    for (const { cell_id, ...ran } of margins.cells) {
      latest.set(cell_id, { ...ran, totals: margins.totals });
    }
  }
  return latest;
}

export function updateMargin(cell: Cell, ran: Ran | null): void {
  // A cell that is scrolled far away has no editor yet.
  cell.ready.then(() => {
    const editor = cell.editor as CodeMirrorEditor | null;
    if (editor && !cell.isDisposed) showInMargin(editor.editor, ran);
  });
}
