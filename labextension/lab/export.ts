/** Writes a recording among the server's files. cudaviz/frontends/lab/exporting.py makes them. */

import { Dialog, InputDialog, showDialog } from "@jupyterlab/apputils";
import { PageConfig, PathExt } from "@jupyterlab/coreutils";
import type { NotebookPanel } from "@jupyterlab/notebook";
import { type Contents, ServerConnection } from "@jupyterlab/services";
import { call } from "./evaluate.ts";

const ENDINGS = [".html", ".cudaviz", ".json"];
const HOW_TO_NAME =
  "End its name with .html for a report, .cudaviz for a trace or .json for Perfetto.";

/** A file as the server's contents API names it. */
export interface Target {
  path: string;
  mayReplace: boolean;
}

export async function askForName(notebook: NotebookPanel): Promise<string | undefined> {
  const { value } = await InputDialog.getText({
    title: "Export the recording beside the notebook",
    label: HOW_TO_NAME,
    text: `${PathExt.basename(notebook.context.localPath, ".ipynb")}.html`,
    okLabel: "Export",
  });
  return value?.trim();
}

export class Exporter {
  readonly #contents: Contents.IManager;
  readonly #notebook: NotebookPanel;

  constructor(contents: Contents.IManager, notebook: NotebookPanel) {
    this.#contents = contents;
    this.#notebook = notebook;
  }

  /** Where `name` leads from the notebook's folder of today. Nothing if its file is to stay. */
  async target(name: string): Promise<Target | undefined> {
    if (!ENDINGS.includes(PathExt.extname(name))) throw new Error(HOW_TO_NAME);
    const { path: home, localPath } = this.#notebook.context;
    const root = PageConfig.getOption("cudavizRoot").replace(/([^/])$/, "$1/");
    const isUnderRoot = root !== "" && name.startsWith(root);
    const local = isUnderRoot
      ? PathExt.normalize(name.slice(root.length))
      : PathExt.join(PathExt.dirname(localPath), name);
    if (local.startsWith("../") || (!isUnderRoot && /^~?\//.test(name))) {
      throw new Error(
        "It is outside JupyterLab's folder. %cudaviz save and report write anywhere.",
      );
    }
    const drive = this.#contents.driveName(home);
    const onDrive = (path: string) => (drive ? `${drive}:${path}` : path);
    const folder = PathExt.dirname(local);
    if ((await this.#typeOf(onDrive(folder))) !== "directory") {
      throw new Error(`The folder ${folder} does not exist. Create it first.`);
    }
    const path = onDrive(local);
    const type = await this.#typeOf(path);
    if (type === "directory") throw new Error("It is a folder. Name a file inside it.");
    if (type && !(await mayReplace(path))) return undefined;
    return { path, mayReplace: Boolean(type) };
  }

  /** Returns whether it wrote. A file that appeared while the kernel was busy is asked about. */
  async write(target: Target): Promise<boolean> {
    const { path } = target;
    const disk = this.#contents.driveName(path) ? "" : PageConfig.getOption("cudavizDisk");
    const root = PageConfig.getOption("cudavizRoot");
    const outcome = await this.#call("export", path, target.mayReplace, root, disk);
    if (outcome === "written") return true;
    if (outcome === "exists") {
      return (await mayReplace(path)) && this.write({ path, mayReplace: true });
    }
    try {
      const exists = Boolean(await this.#typeOf(path));
      if (exists && !target.mayReplace && !(await mayReplace(path))) return false;
      await this.#upload(outcome, path, exists);
      return true;
    } finally {
      this.#call("discard", outcome).catch(() => {});
    }
  }

  /** From a kernel that cannot see the server's folder. */
  async #upload(ticket: string, path: string, exists: boolean): Promise<void> {
    const save = (to: string, content: string, chunk?: number) =>
      this.#contents.save(to, { type: "file", format: "base64", content, chunk });
    let piece = await this.#call("read", ticket);
    let next = await this.#call("read", ticket);
    if (!next) return void (await save(path, piece));
    // Pieces are appended to their file, so the older one stays until all have come.
    const draft = `${path}.${ticket}.part`;
    try {
      for (let chunk = 1; next; chunk++) {
        await save(draft, piece, chunk);
        [piece, next] = [next, await this.#call("read", ticket)];
      }
      await save(draft, piece, -1);
      if (exists) await this.#contents.delete(path);
    } catch (error) {
      await this.#contents.delete(draft).catch(() => {});
      throw error;
    }
    await this.#contents.rename(draft, path);
  }

  #call(name: string, ...values: (string | boolean)[]): Promise<string> {
    return call(this.#notebook, "exporting", name, ...values);
  }

  async #typeOf(path: string): Promise<string | undefined> {
    try {
      return (await this.#contents.get(path, { content: false })).type;
    } catch (error) {
      if (error instanceof ServerConnection.ResponseError && error.response.status === 404) return;
      throw error;
    }
  }
}

async function mayReplace(path: string): Promise<boolean> {
  const { button } = await showDialog({
    title: "Replace the file?",
    body: `${path} exists already.`,
    buttons: [Dialog.cancelButton(), Dialog.warnButton({ label: "Replace" })],
    // It may come up while the user is typing.
    defaultButton: 0,
  });
  return button.accept;
}
