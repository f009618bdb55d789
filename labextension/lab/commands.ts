/** Start, stop and export. cudaviz/frontends/lab/commands.py carries them out. */

import type { JupyterFrontEnd } from "@jupyterlab/application";
import {
  Dialog,
  type ICommandPalette,
  InputDialog,
  Notification,
  showDialog,
} from "@jupyterlab/apputils";
import { PathExt } from "@jupyterlab/coreutils";
import type { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import type { Widget } from "@lumino/widgets";

export const COMMANDS = {
  start: "cudaviz:start",
  stop: "cudaviz:stop",
  export: "cudaviz:export",
  panel: "cudaviz:show-panel",
};

const MODULE = '__import__("importlib").import_module("cudaviz.frontends.lab.commands")';
const SHOWN_MS = 5000;

type Answer =
  | { status: "ok"; data: { "text/plain": string } }
  | { status: "error"; ename: string; evalue: string };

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

  forNotebook(COMMANDS.start, "Start Recording", (notebook) => {
    showPanel();
    return inKernel(notebook, "start recording", "start()");
  });
  forNotebook(COMMANDS.stop, "Stop Recording", (notebook) =>
    inKernel(notebook, "stop recording", "stop()"),
  );
  forNotebook(COMMANDS.export, "Export Recording…", async (notebook) => {
    const name = await askForName(app, notebook);
    // A JSON string is also a Python string.
    if (name) await inKernel(notebook, `export ${name}`, `export(${JSON.stringify(name)})`);
  });
  app.commands.addCommand(COMMANDS.panel, { label: "cudaviz: Show Panel", execute: showPanel });
  for (const command of Object.values(COMMANDS)) palette?.addItem({ command, category: "cudaviz" });
}

async function askForName(app: JupyterFrontEnd, notebook: NotebookPanel): Promise<string | null> {
  const { path } = notebook.context;
  const { value } = await InputDialog.getText({
    title: "Export the recording",
    label: "End the name with .html for a report, .cudaviz for a trace or .json for Perfetto.",
    text: `${PathExt.basename(path, ".ipynb")}.html`,
    okLabel: "Export",
  });
  const name = value?.trim();
  if (!name) return null;
  const exists = await app.serviceManager.contents
    .get(PathExt.join(PathExt.dirname(path), name), { content: false })
    .catch(() => false);
  if (!exists) return name;
  const { button } = await showDialog({
    title: "Replace the file?",
    body: `${name} exists already.`,
    buttons: [Dialog.cancelButton(), Dialog.warnButton({ label: "Replace" })],
  });
  return button.accept ? name : null;
}

async function inKernel(notebook: NotebookPanel, what: string, call: string): Promise<void> {
  const busy = notebook.sessionContext.session?.kernel?.status === "busy";
  const id = Notification.emit(
    busy ? `cudaviz will ${what} when the running cell ends.` : `cudaviz is about to ${what}.`,
    "in-progress",
    { autoClose: false },
  );
  // A new notification, as JupyterLab loses the update of one that it has not drawn yet.
  try {
    Notification.success(await evaluate(notebook, `${MODULE}.${call}`), { autoClose: SHOWN_MS });
  } catch (error) {
    Notification.error(`Could not ${what}. ${(error as Error).message}`, { autoClose: false });
  }
  Notification.dismiss(id);
}

/** An expression leaves no trace in the kernel's history, nor a traceback if it fails. */
async function evaluate(notebook: NotebookPanel, expression: string): Promise<string> {
  const kernel = notebook.sessionContext.session?.kernel;
  if (!kernel) throw new Error("This notebook has no kernel. Start one first.");
  const request = { code: "", silent: true, user_expressions: { answer: expression } };
  const { content } = await kernel.requestExecute(request).done;
  // A cell that fails or is interrupted cancels what waits behind it.
  if (content.status.startsWith("abort")) return evaluate(notebook, expression);
  const answer =
    content.status === "ok" && (content.user_expressions?.answer as Answer | undefined);
  if (!answer) throw new Error("cudaviz needs an IPython kernel.");
  if (answer.status === "ok") return answer.data["text/plain"];
  if (answer.ename !== "ModuleNotFoundError") throw new Error(answer.evalue);
  throw new Error(`${answer.evalue}. Install cudaviz where this notebook's kernel runs.`);
}
