/** Start, stop and export, and the notifications that say how they went. */

import type { JupyterFrontEnd } from "@jupyterlab/application";
import { Dialog, type ICommandPalette, Notification, showDialog } from "@jupyterlab/apputils";
import type { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import type { Widget } from "@lumino/widgets";
import { call } from "./evaluate.ts";
import { askForName, Exporter } from "./export.ts";
import { linkOf } from "./link.ts";

export const COMMANDS = {
  start: "cudaviz:start",
  stop: "cudaviz:stop",
  export: "cudaviz:export",
  panel: "cudaviz:show-panel",
};

const SHOWN_MS = 5000;
/** JupyterLab cuts a longer notification short. */
const MOST_LETTERS = 140;
const REFRESH_FILES = "filebrowser:refresh";

export function addCommands(
  app: JupyterFrontEnd,
  notebooks: INotebookTracker,
  panel: Widget,
  palette: ICommandPalette | null,
): void {
  const showPanel = () => app.shell.activateById(panel.id);
  const forNotebook = (id: string, label: string, act: (notebook: NotebookPanel) => unknown) =>
    app.commands.addCommand(id, {
      label: `cudaviz: ${label}`,
      isEnabled: () => notebooks.currentWidget !== null,
      execute: () => notebooks.currentWidget && act(notebooks.currentWidget),
    });
  const change = (notebook: NotebookPanel, verb: "start" | "stop") =>
    tellOutcome(`${verb} recording`, (what) =>
      inKernel(notebook, COMMANDS[verb], what, call(notebook, "commands", verb)),
    );

  forNotebook(COMMANDS.start, "Start Recording", (notebook) => {
    showPanel();
    return change(notebook, "start");
  });
  forNotebook(COMMANDS.stop, "Stop Recording", (notebook) => change(notebook, "stop"));
  forNotebook(COMMANDS.export, "Export Recording…", async (notebook) => {
    const name = await askForName(notebook);
    if (!name) return;
    const exporter = new Exporter(app.serviceManager.contents, notebook);
    await tellOutcome(`export ${name}`, async (what) => {
      const target = await exporter.target(name);
      if (!target) return;
      if (!(await inKernel(notebook, COMMANDS.export, what, exporter.write(target)))) return;
      if (app.commands.hasCommand(REFRESH_FILES)) app.commands.execute(REFRESH_FILES);
      return `Wrote ${target.path}.`;
    });
  });
  app.commands.addCommand(COMMANDS.panel, { label: "cudaviz: Show Panel", execute: showPanel });
  for (const command of Object.values(COMMANDS)) palette?.addItem({ command, category: "cudaviz" });
}

/** The panel shows the wait. A notification of progress spins for ever if its dismissal is lost. */
function inKernel<T>(notebook: NotebookPanel, command: string, what: string, work: Promise<T>) {
  const status = notebook.sessionContext.session?.kernel?.status;
  if (status === "busy") notify(`cudaviz will ${what} when the running cell ends.`, "info");
  // As after a reload during a cell.
  if (status === "unknown") notify(`cudaviz will ${what} when the kernel is free.`, "info");
  return linkOf(notebook).waitFor({ command, what }, work);
}

async function tellOutcome(what: string, act: (what: string) => Promise<string | undefined>) {
  try {
    const answer = await act(what);
    if (answer) notify(answer, "success");
  } catch (error) {
    notify(`Could not ${what}. ${(error as Error).message}`, "error");
  }
}

function notify(message: string, type: "info" | "success" | "error"): void {
  const text = message.replaceAll("`", "");
  const showAll = () => showDialog({ title: "cudaviz", body: text, buttons: [Dialog.okButton()] });
  const isCut = text.length > MOST_LETTERS;
  // Code in backticks is there to be copied, which takes a while.
  const stays = type === "error" || isCut || text !== message;
  Notification.emit(text, type, {
    autoClose: stays ? false : SHOWN_MS,
    actions: isCut ? [{ label: "Read all", callback: showAll }] : [],
  });
}
