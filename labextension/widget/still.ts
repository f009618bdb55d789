/** The static picture that cudaviz/views/live/widget.py leaves in a cell's outputs. */

import type { ICodeCellModel } from "@jupyterlab/cells";
import type { INotebookModel } from "@jupyterlab/notebook";

/** By MIME type. */
export type Still = Partial<Record<"text/html" | "text/plain", string>>;

const UNFINISHED = '<p class="cudaviz-unfinished">';

/** A reloaded page has forgotten the picture's display id, and so ignores Python's updates of it. */
export function renewStill(cells: INotebookModel["cells"], id: string, still: Still): void {
  for (let cell = 0; cell < cells.length; cell++) {
    const { outputs } = cells.get(cell) as Partial<ICodeCellModel>;
    for (let index = 0; outputs && index < outputs.length; index++) {
      const data = outputs.get(index).toJSON().data as Still | undefined;
      // A file holds text as a list of lines.
      const html = [data?.["text/html"]].flat().join("");
      // A finished picture stays, as a widget's saved state may be older.
      if (!html.includes(`${id}">${UNFINISHED}`) || html === still["text/html"]) continue;
      outputs.set(index, { output_type: "display_data", data: { ...still }, metadata: {} });
    }
  }
}
