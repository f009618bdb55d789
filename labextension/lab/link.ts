/** One notebook's end of the comm that cudaviz/frontends/lab/link.py opens. */

import type { NotebookPanel } from "@jupyterlab/notebook";
import type { Kernel } from "@jupyterlab/services";
import { entry } from "../viewer/data/arrays.ts";
import type { Place } from "../viewer/data/places.ts";
import { type Message, Receiver } from "../viewer/data/receiver.ts";
import type { Margins } from "./cell-margins.ts";

const TARGET = "cudaviz";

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

type Incoming = Message | ({ type: "state" } & State) | { type: "cells"; cells: CellRun[] };

export class Link {
  state: State = { recording: null };
  receiver?: Receiver;
  readonly runs = new Map<string, CellRun>();
  #kernel: Kernel.IKernelConnection | null = null;
  #comm?: Kernel.IComm;
  #shown = false;
  readonly #listeners = new Set<() => void>();

  constructor(notebook: NotebookPanel) {
    const session = notebook.sessionContext;
    session.kernelChanged.connect((_, { newValue }) => this.#use(newValue));
    session.statusChanged.connect((_, status) => {
      if (["restarting", "autorestarting", "dead"].includes(status)) this.#forget();
    });
    this.#use(session.session?.kernel ?? null);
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

  async #use(kernel: Kernel.IKernelConnection | null): Promise<void> {
    this.#forget();
    this.#kernel = kernel;
    if (!kernel?.handleComms) return;
    kernel.registerCommTarget(TARGET, (comm) => this.#attach(comm, false));
    // After a page reload the kernel's end is open already.
    const reply = await kernel.requestCommInfo({ target_name: TARGET }).catch(() => undefined);
    if (reply?.content.status !== "ok" || kernel !== this.#kernel || this.#comm) return;
    const [id] = Object.keys(reply.content.comms);
    if (id && !kernel.hasComm(id)) this.#attach(kernel.createComm(TARGET, id), true);
  }

  #attach(comm: Kernel.IComm, resend: boolean): void {
    this.#forget();
    this.#comm = comm;
    comm.onMsg = ({ content, buffers }) => {
      this.#receive(content.data as unknown as Incoming, buffers ?? []);
    };
    comm.onClose = () => this.#forget();
    this.#tell(resend);
  }

  #tell(resend: boolean): void {
    if (!this.#comm || this.#comm.isDisposed || this.#kernel?.isDisposed) return;
    this.#comm.send({ type: "watch", shown: this.#shown, resend });
  }

  #receive(message: Incoming, buffers: (ArrayBuffer | ArrayBufferView)[]): void {
    if (message.type === "packet") {
      this.receiver?.receive(message, buffers);
      return;
    }
    if (message.type === "cells") {
      for (const run of message.cells) this.runs.set(run.cell_id, run);
    } else {
      if (message.recording !== this.state.recording) {
        const ask = () => this.#tell(true);
        this.receiver = message.recording === null ? undefined : new Receiver(ask);
      }
      this.state = message;
    }
    this.#changed();
  }

  /** The lines under cells stay, as their outputs do. */
  #forget(): void {
    this.#comm = this.receiver = undefined;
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
