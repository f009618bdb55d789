/** Keeps a live view's static picture moving after a reload, while its widget waits for the cell. */

import type { NotebookPanel } from "@jupyterlab/notebook";
import type { KernelMessage } from "@jupyterlab/services";
import { renewStill, type Still } from "../widget/still.ts";

export function followStills({ sessionContext, model }: NotebookPanel): void {
  sessionContext.iopubMessage.connect((_, { header, content }) => {
    if (!model || model.isDisposed || header.msg_type !== "update_display_data") return;
    const { transient, data } = content as KernelMessage.IUpdateDisplayDataMsg["content"];
    const id = transient?.display_id;
    if (id?.startsWith("cudaviz-still-")) renewStill(model.cells, id, data as Still);
  });
}
