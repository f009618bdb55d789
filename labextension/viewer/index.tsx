/** The viewer. It knows no host: an adapter gives it an element and a Receiver. */

import { render } from "preact";
import type { Receiver } from "./data/receiver.ts";
import type { Span } from "./data/trace.ts";
import { type Options, Session } from "./session.ts";
import { STYLES } from "./styles/index.ts";
import { pageTheme, watchPageTheme } from "./theme.ts";
import { App } from "./ui/app.tsx";
import { bringIntoSight } from "./ui/sight.ts";

export { fromBase64 } from "./data/column-codec.ts";
export type { Place } from "./data/places.ts";
export { type Message, Receiver } from "./data/receiver.ts";
export type { Options, Span };

export interface Viewer {
  /** Shows a selection that was made elsewhere. */
  setSelection(span: Span | null): void;
  destroy(): void;
}

export function mountViewer(
  element: HTMLElement,
  receiver: Receiver,
  options: Options = {},
): Viewer {
  const host = element.appendChild(document.createElement("div"));
  host.className = "cudaviz-view";
  // Keeps a notebook's one-letter commands, such as D D, away from our keys.
  host.dataset.lmSuppressShortcuts = "true";
  const root = host.attachShadow({ mode: "open" });

  let ready = false;
  let stale = true;
  let frame = 0;
  const draw = () => {
    frame = 0;
    if (stale) ready = session.catchUp();
    stale = false;
    render(
      [<style key="style">{STYLES}</style>, <App key="app" session={session} ready={ready} />],
      root,
    );
    bringIntoSight(root, session.sought.splice(0));
  };
  const drawSoon = () => {
    frame ||= requestAnimationFrame(draw);
  };
  const session = new Session(receiver, options, pageTheme(), drawSoon);
  const cleanups = [
    receiver.subscribe(() => {
      stale = true;
      drawSoon();
    }),
    watchPageTheme(() => session.set({ theme: pageTheme() })),
  ];
  draw();

  return {
    setSelection: (selection) => session.set({ selection }),
    destroy() {
      for (const cleanup of cleanups) cleanup();
      cancelAnimationFrame(frame);
      render(null, root);
      host.remove();
    },
  };
}
