import { LabIcon } from "@jupyterlab/ui-components";

/** Three lanes of a timeline. */
export const icon = new LabIcon({
  name: "cudaviz:icon",
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">
    <path class="jp-icon3 jp-icon-selectable" fill="#616161"
      d="M2 4h9v4H2zM13 4h4v4h-4zM7 10h11v4H7zM20 10h2v4h-2zM4 16h4v4H4zM12 16h10v4H12z"/>
  </svg>`,
});
