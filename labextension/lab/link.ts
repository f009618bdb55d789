/** One notebook's end of the comm that cudaviz/frontends/lab/link.py opens. */

import type { ISessionContext } from "@jupyterlab/apputils";
import { PageConfig } from "@jupyterlab/coreutils";
import type { NotebookPanel } from "@jupyterlab/notebook";
import { type Kernel, KernelMessage } from "@jupyterlab/services";
import { entry } from "../viewer/data/arrays.ts";
import type { Place } from "../viewer/data/places.ts";
import { type Message, Receiver } from "../viewer/data/receiver.ts";
import type { Margins } from "./cell-margins.ts";

const TARGET = "cudaviz";
const REQUEST = "comm_info_request";
/** Where it is tracked, the end of our request would show a busy kernel as idle. */
const MAY_USE_CONTROL = PageConfig.getOption("untracked_message_types").includes(REQUEST);
const MS_BETWEEN_ASKS = 1000;

export interface Warning {
  kind: string;
  severity: "error" | "warning";
  message: string;
  fix: string;
  place?: Place;
}

export interface CellRun {
  cell_id: string;
  /** Tells one run of a cell from the next. */
  start_ns: string;
  peak_used_bytes: number | null;
  peak_host_bytes: number | null;
  host_libraries: string;
  peak_unfollowed_bytes?: number | null;
  gpu_ns: number | null;
  warnings: Warning[];
  judged_whole: boolean;
  failed_rules: string[];
  margins?: Margins | null;
}

interface State {
  /** Counts the kernel's recordings. Null while it has none. */
  recording: number | null;
  active?: boolean;
  /** The kernel stopped feeding the panel, as it was hidden. */
  paused?: boolean;
}

type Incoming =
  | Message
  | ({ type: "state" } & State)
  | { type: "cells"; cells: CellRun[] }
  | { type: "unloaded" };

/** A command that the kernel has not finished. */
interface Wait {
  command: string;
  what: string;
}

export class Link {
  /** Whether cudaviz is loaded in the kernel. Undefined until the kernel has said. */
  loaded?: boolean;
  state: State = { recording: null };
  receiver?: Receiver;
  readonly runs = new Map<string, CellRun>();
  readonly waits = new Set<Wait>();
  readonly #session: ISessionContext;
  #commId?: string;
  /** Who signs for a kernel that is ending. While it is busy, it sends on until it is killed. */
  #endingSigner?: string;
  #shown = false;
  readonly #listeners = new Set<() => void>();

  constructor(notebook: NotebookPanel) {
    const session = notebook.sessionContext;
    this.#session = session;
    session.kernelChanged.connect(() => this.#meetKernel());
    session.statusChanged.connect((_, status) => {
      if (["restarting", "autorestarting", "dead"].includes(status)) this.#forget();
    });
    // After a page reload, a restart or a break in the network.
    session.connectionStatusChanged.connect(() => {
      this.#tell(true);
      this.#changed();
    });
    session.iopubMessage.connect((_, message) => this.#hear(message));
    notebook.context.pathChanged.connect(() => this.#changed());
    this.#meetKernel();
  }

  get hasKernel(): boolean {
    return this.#kernel !== undefined;
  }

  get isConnected(): boolean {
    return this.#kernel?.connectionStatus === "connected";
  }

  /** Returns what unsubscribes. */
  subscribe(listener: () => void): () => void {
    this.#listeners.add(listener);
    return () => this.#listeners.delete(listener);
  }

  /** Tells the kernel whether anyone sees the panel. */
  set shown(shown: boolean) {
    if (shown === this.#shown) return;
    this.#shown = shown;
    this.#tell(false);
  }

  async waitFor<T>(wait: Wait, work: Promise<T>): Promise<T> {
    this.waits.add(wait);
    this.#changed();
    try {
      return await work;
    } finally {
      this.waits.delete(wait);
      this.#changed();
    }
  }

  get #kernel(): Kernel.IKernelConnection | undefined {
    return this.#session.session?.kernel ?? undefined;
  }

  #meetKernel(): void {
    this.#forget();
    // JupyterLab closes a comm whose target it does not know.
    this.#kernel?.registerCommTarget(TARGET, () => {});
    this.#tell(true);
  }

  /** A busy kernel reads no comm message, but it answers this request on its control channel. */
  async #tell(resend: boolean): Promise<void> {
    const kernel = this.#kernel;
    const language = (await kernel?.spec.catch(() => undefined))?.language;
    if (!kernel || kernel !== this.#kernel || !this.isConnected || kernel.status === "dead") return;
    const useControl = MAY_USE_CONTROL && language?.toLowerCase() === "python";
    const request = KernelMessage.createMessage<KernelMessage.ICommInfoRequestMsg>({
      msgType: REQUEST,
      channel: (useControl ? "control" : "shell") as "shell",
      session: kernel.clientId,
      username: kernel.username,
      content: { target_name: TARGET },
      metadata: { [TARGET]: { shown: this.#shown, resend } },
    });
    const future = useControl
      ? kernel.sendControlMessage(request as unknown as KernelMessage.IControlMessage, true)
      : kernel.sendShellMessage(request, true);
    // A restart cancels it, and is followed by a new one.
    future.done.catch(() => {});
    future.onReply = ({ content }: KernelMessage.IMessage) => {
      const { comms } = content as { comms?: object };
      if (kernel !== this.#kernel || this.#commId || Object.keys(comms ?? {}).length) return;
      this.loaded = false;
      this.#changed();
    };
  }

  /** A restart from another page keeps the connection, so nothing tells when the next kernel is up. */
  async #askUntilAnswered(): Promise<void> {
    const kernel = this.#kernel;
    while (
      kernel &&
      kernel === this.#kernel &&
      kernel.status !== "dead" &&
      this.loaded === undefined
    ) {
      this.#tell(true);
      await new Promise((resolve) => setTimeout(resolve, MS_BETWEEN_ASKS));
    }
  }

  /** Reads IOPub itself: JupyterLab hands on only the comms that this very connection saw open. */
  #hear({ header, content, buffers }: KernelMessage.IMessage): void {
    if (header.session === this.#endingSigner) return;
    if (header.msg_type === "shutdown_reply") {
      this.#endingSigner = header.session;
      this.#forget();
      if ((content as { restart: boolean }).restart) this.#askUntilAnswered();
    }
    const { comm_id: id, data } = content as { comm_id?: string; data?: unknown };
    if (!id?.startsWith(`${TARGET}-`) || header.msg_type === "comm_close") return;
    if (id !== this.#commId) {
      this.#forget();
      this.#commId = id;
    }
    if (header.msg_type === "comm_open") this.#tell(false);
    else this.#receive(data as Incoming, buffers ?? []);
  }

  #receive(message: Incoming, buffers: (ArrayBuffer | ArrayBufferView)[]): void {
    if (message.type === "packet") {
      this.receiver?.receive(message, buffers);
      return;
    }
    if (message.type === "cells") {
      for (const run of message.cells) this.runs.set(run.cell_id, run);
    } else if (message.type === "unloaded") {
      this.#forget();
      this.loaded = false;
    } else {
      if (message.recording !== this.state.recording) {
        const ask = () => this.#tell(true);
        this.receiver = message.recording === null ? undefined : new Receiver(ask);
      }
      this.loaded = true;
      this.state = message;
      // Another page on this kernel said that its panel was hidden.
      if (message.paused && this.#shown) this.#tell(false);
    }
    this.#changed();
  }

  /** The lines under cells stay, as their outputs do. */
  #forget(): void {
    this.#commId = this.loaded = this.receiver = undefined;
    this.state = { recording: null };
    this.#changed();
  }

  #changed(): void {
    for (const listener of this.#listeners) listener();
  }
}

const links = new WeakMap<object, Link>();

/** Two views of one notebook share a link. */
export function linkOf(notebook: NotebookPanel): Link {
  return entry(links, notebook.context, () => new Link(notebook));
}
