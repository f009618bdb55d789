/** Opens trace files as documents. cudaviz/frontends/lab/server.py reads them. */

import type { ILayoutRestorer, JupyterFrontEnd } from "@jupyterlab/application";
import { Dialog, showDialog, WidgetTracker } from "@jupyterlab/apputils";
import { URLExt } from "@jupyterlab/coreutils";
import {
  ABCWidgetFactory,
  Base64ModelFactory,
  type DocumentRegistry,
  DocumentWidget,
} from "@jupyterlab/docregistry";
import { type Contents, ServerConnection } from "@jupyterlab/services";
import { Widget } from "@lumino/widgets";
import { Receiver } from "../viewer/data/receiver.ts";
import { element } from "./dom.ts";
import { icon } from "./icon.ts";
import type { Jump, Jumper } from "./jump.ts";
import { mount } from "./mount.ts";

const FACTORY = "cudaviz";
const MODEL = "cudaviz-unread";
const FILE_TYPES = {
  "cudaviz trace": [".cudaviz", ".cudaviz.gz"],
  "PyTorch memory snapshot": [".pickle", ".pkl", ".pickle.gz", ".pkl.gz"],
  "PyTorch profiler trace": [".pt.trace.json", ".json.gz"],
};

/** Keeps JupyterLab from downloading the file itself, which may be gigabytes. */
class UnreadModelFactory extends Base64ModelFactory {
  override get name(): string {
    return MODEL;
  }

  override get fileFormat(): Contents.FileFormat {
    return null;
  }
}

/**
 * The model is empty, so there is nothing to save, and a checkpoint would copy the whole file.
 * JupyterLab tries both on any file that the server may write, even in a read-only viewer.
 */
function neverWrite(context: DocumentRegistry.Context): void {
  context.save = async () => {};
  context.listCheckpoints = async () => [];
  context.createCheckpoint = async () => ({ id: "", last_modified: "" });
  context.saveAs = async () => {
    await showDialog({
      title: "A trace is only read here",
      body: "To copy it, choose Duplicate on it in the file browser.",
      buttons: [Dialog.okButton()],
    });
    return false;
  };
}

class TraceFile extends Widget {
  #unmount?: () => void;
  #version?: string;

  constructor(context: DocumentRegistry.Context, jump: Jump) {
    super();
    this.addClass("cudaviz-file");
    // A new time of change comes with "Reload from Disk".
    const showIfNew = () => {
      const version = context.contentsModel?.last_modified;
      if (version === this.#version) return;
      this.#version = version;
      this.#show(context.localPath, jump);
    };
    context.ready.then(() => {
      showIfNew();
      context.fileChanged.connect(showIfNew);
    });
  }

  override dispose(): void {
    this.#unmount?.();
    super.dispose();
  }

  async #show(path: string, jump: Jump): Promise<void> {
    const version = this.#version;
    this.#unmount?.();
    const hint = element("p", "cudaviz-hint", `Reading ${path}…`);
    this.node.replaceChildren(hint);
    try {
      const receiver = new Receiver();
      await receiver.load(await fetchTrace(path));
      if (this.isDisposed || version !== this.#version) return;
      hint.remove();
      this.#unmount = mount(this.node, receiver, { jump });
    } catch (error) {
      hint.textContent = (error as Error).message;
      hint.setAttribute("role", "alert");
    }
  }
}

async function fetchTrace(path: string): Promise<Uint8Array<ArrayBuffer>> {
  const settings = ServerConnection.makeSettings();
  const url = URLExt.join(settings.baseUrl, "cudaviz", "traces", URLExt.encodeParts(path));
  const response = await ServerConnection.makeRequest(url, {}, settings);
  if (response.ok) return new Uint8Array(await response.arrayBuffer());
  if (response.status === 422) throw new Error((await response.json()).message);
  throw new Error(
    `The server did not read ${path} (status ${response.status}). ` +
      "If you installed cudaviz after starting JupyterLab, restart JupyterLab.",
  );
}

export function addTraceFiles(
  app: JupyterFrontEnd,
  jumper: Jumper,
  restorer: ILayoutRestorer | null,
): void {
  class Factory extends ABCWidgetFactory<DocumentWidget> {
    protected createNewWidget(context: DocumentRegistry.Context): DocumentWidget {
      neverWrite(context);
      return new DocumentWidget({ context, content: new TraceFile(context, jumper.from()) });
    }
  }
  for (const [name, extensions] of Object.entries(FILE_TYPES)) {
    app.docRegistry.addFileType({
      name,
      displayName: name,
      extensions,
      icon,
      fileFormat: "base64",
    });
  }
  const names = Object.keys(FILE_TYPES);
  const factory = new Factory({
    name: FACTORY,
    modelName: MODEL,
    fileTypes: [...names, "json"],
    defaultFor: names,
    readOnly: true,
  });
  app.docRegistry.addModelFactory(new UnreadModelFactory());
  app.docRegistry.addWidgetFactory(factory);

  const tracker = new WidgetTracker<DocumentWidget>({ namespace: "cudaviz-files" });
  factory.widgetCreated.connect((_, widget) => {
    widget.title.icon = icon;
    widget.context.pathChanged.connect(() => tracker.save(widget));
    tracker.add(widget);
  });
  restorer?.restore(tracker, {
    command: "docmanager:open",
    args: ({ context }) => ({ path: context.path, factory: FACTORY }),
    name: ({ context }) => context.path,
  });
}
