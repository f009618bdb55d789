import type { Receiver } from "../viewer/data/receiver.ts";
import type { Options } from "../viewer/session.ts";

/** Loads the viewer only when one is wanted, so JupyterLab starts no slower. Returns its undoing. */
export function mount(node: HTMLElement, receiver: Receiver, options: Options): () => void {
  const viewer = import("../viewer/index.tsx").then(({ mountViewer }) =>
    mountViewer(node, receiver, options),
  );
  return () => void viewer.then((mounted) => mounted.destroy());
}
