/** The part of anywidget's model that the adapter uses. */

import type { INotebookModel } from "@jupyterlab/notebook";
import type { Kernel } from "@jupyterlab/services";
import type { Message } from "../viewer/data/receiver.ts";

export type Listener = (message: Message, buffers: DataView[]) => void;

export interface Model {
  get<T>(name: string): T;
  set(name: string, value: unknown): void;
  save_changes(): void;
  send(message: unknown): void;
  on(event: string, listener: Listener): void;
  off(event: string, listener: Listener): void;
  widget_manager: {
    get_model(id: string): Promise<Model>;
    kernel?: Partial<Kernel.IKernelConnection> | null;
    context?: { model?: Partial<INotebookModel> } | null;
  };
}

/** Keeps a widget's news until the viewer's code has loaded and takes it. */
export interface Inbox {
  held: Parameters<Listener>[];
  deliver?: Listener;
  isKernelGone?: boolean;
  onKernelGone?: () => void;
}
