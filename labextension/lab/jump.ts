/** Going from a line in a trace to that line in a cell or a file. */

import type { JupyterFrontEnd } from "@jupyterlab/application";
import type { Cell, ICodeCellModel } from "@jupyterlab/cells";
import { PageConfig } from "@jupyterlab/coreutils";
import type { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import type { Place } from "../viewer/data/places.ts";
import type { Options } from "../viewer/session.ts";
import { lineNow } from "./lines.ts";

export type Jump = NonNullable<Options["jump"]>;
type Editor = NonNullable<Cell["editor"]>;

export class Jumper {
  readonly #app: JupyterFrontEnd;
  readonly #notebooks: INotebookTracker;

  constructor(app: JupyterFrontEnd, notebooks: INotebookTracker) {
    this.#app = app;
    this.#notebooks = notebooks;
  }

  /** Copies of a notebook have the same cell ids, so `home` is searched first. */
  from(home?: NotebookPanel): Jump {
    return {
      can: (place) => Boolean(this.#cell(place, home) ?? servedPath(place)),
      to: (place) => this.#go(place, home),
    };
  }

  /** A widget cannot reach JupyterLab, so it asks with events. Cancelling one means yes. */
  answerWidgets(): void {
    for (const type of ["cudaviz:can-jump", "cudaviz:jump"]) {
      document.addEventListener(type, (event) => {
        const jump = this.from(
          this.#notebooks.find(({ node }) => node.contains(event.target as Node)),
        );
        const place = (event as CustomEvent<Place>).detail;
        if (!jump.can(place)) return;
        event.preventDefault();
        if (type === "cudaviz:jump") jump.to(place);
      });
    }
  }

  #cell(place: Place, home?: NotebookPanel): [NotebookPanel, Cell] | undefined {
    const { cellId } = place;
    if (!cellId) {
      const cell = home?.content.widgets.find((each) => hasPromptAndLine(each, place));
      return home && cell && [home, cell];
    }
    for (const notebook of [...(home ? [home] : []), ...this.#notebooks.filter(() => true)]) {
      const cell = notebook.content.widgets.find(({ model }) => model.id === cellId);
      if (cell) return [notebook, cell];
    }
    return undefined;
  }

  async #go(place: Place, home?: NotebookPanel): Promise<void> {
    const found = this.#cell(place, home);
    const editor = found ? await this.#showCell(...found) : await this.#showFile(place);
    if (!editor) return;
    const line = lineNow(editor.model.sharedModel.getSource(), place);
    const end = { line, column: editor.getLine(line)?.length ?? 0 };
    editor.focus();
    editor.setSelection({ start: { line, column: 0 }, end });
    editor.revealPosition(end);
  }

  async #showCell(panel: NotebookPanel, cell: Cell): Promise<Editor | null> {
    const notebook = panel.content;
    this.#app.shell.activateById(panel.id);
    notebook.deselectAll();
    notebook.activeCellIndex = notebook.widgets.indexOf(cell);
    cell.inputHidden = false;
    await notebook.scrollToCell(cell);
    await cell.ready;
    notebook.mode = "edit";
    return cell.editor;
  }

  async #showFile(place: Place): Promise<Editor | undefined> {
    const path = servedPath(place);
    if (!path) return undefined;
    const opened = await this.#app.commands.execute("docmanager:open", { path, factory: "Editor" });
    await opened?.revealed;
    return opened?.content.editor;
  }
}

/** A cell that ran before `%load_ext cudaviz`, or with it, has no id in a trace. */
function hasPromptAndLine({ model }: Cell, { label, source }: Place): boolean {
  const count = (model as Partial<ICodeCellModel>).executionCount;
  if (!label.startsWith(`In[${count}]`)) return false;
  const lines = model.sharedModel.getSource().split("\n");
  return lines.some((line) => line.trim() === source?.trim());
}

/** The server's name for a file, if it lies in the folder that is served. */
function servedPath({ file, cellId }: Place): string | undefined {
  const root = PageConfig.getOption("cudavizRoot");
  if (!root || cellId) return undefined;
  const folder = root.endsWith("/") ? root : `${root}/`;
  const path = file.startsWith(folder) ? file.slice(folder.length) : undefined;
  // The server refuses hidden folders, such as .venv.
  return path && !/(^|\/)\./.test(path) ? path : undefined;
}
