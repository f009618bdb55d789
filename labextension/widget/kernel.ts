/** What JupyterLab and Notebook 7 tell of a widget's kernel. Other hosts tell nothing. */

import type { Model } from "./model.ts";

const ENDED = ["restarting", "autorestarting", "dead"];

/** ipywidgets tells a widget of a restart, but not of a kernel that was shut down or is cut off. */
export function onKernelGone(model: Model, listener: () => void): void {
  const { kernel } = model.widget_manager;
  kernel?.statusChanged?.connect((_, status) => ENDED.includes(status) && listener());
  kernel?.connectionStatusChanged?.connect((_, status) => status === "disconnected" && listener());
  kernel?.disposed?.connect(listener);
  // A restart from another page shows only in the messages, and the next kernel's first can be lost.
  let isEnding = false;
  let signer: string | undefined;
  kernel?.iopubMessage?.connect((_, { header }) => {
    // A busy kernel sends batches until it is killed, and each would make the view live again.
    isEnding ||= header.msg_type === "shutdown_reply";
    if (isEnding) return listener();
    if (header.msg_type !== "status" && header.msg_type !== "comm_msg") return;
    if (signer && signer !== header.session) listener();
    signer = header.session;
  });
}
