/** The widget's adapter: the trace comes in messages, and the selection goes back as a trait. */

import { entry } from "../viewer/data/arrays.ts";
import { mountViewer, type Place, Receiver, type Span, type Viewer } from "../viewer/index.tsx";
import type { Inbox, Model } from "./model.ts";
import type { Still } from "./still.ts";

/** A new widget's trace is already on its way. After a page reload it must be asked for. */
const ASK_AFTER_MS = 400;
const CUT_OFF =
  "The kernel went away during this recording. Its last events may be missing, and findings and " +
  "tables may be older than the charts.";
const receivers = new WeakMap<Inbox, Receiver>();

function receiverOf(model: Model, inbox: Inbox): Receiver {
  return entry(receivers, inbox, () => {
    const ask = () => model.send({ type: "resync" });
    const receiver = new Receiver(ask);
    const timer = setTimeout(ask, ASK_AFTER_MS);
    inbox.deliver = (message, buffers) => {
      clearTimeout(timer);
      receiver.receive(message, buffers);
    };
    for (const held of inbox.held.splice(0)) inbox.deliver(...held);
    inbox.onKernelGone = () => receiver.cutOff(CUT_OFF);
    if (inbox.isKernelGone) inbox.onKernelGone();
    return receiver;
  });
}

/** The JupyterLab extension answers these events by cancelling them. */
function offer(element: HTMLElement, type: string, place: Place): boolean {
  return !element.dispatchEvent(
    new CustomEvent(type, { detail: place, bubbles: true, cancelable: true }),
  );
}

/** The static picture, where it is no output of its own: in marimo, or inside another widget. */
function standIn(model: Model): Element | null {
  if (model.get<boolean>("_is_still_displayed")) return null;
  const template = document.createElement("template");
  template.innerHTML = model.get<Still>("_still")["text/html"] ?? "";
  const picture = template.content.querySelector(".cudaviz-still");
  picture?.removeAttribute("class");
  return picture;
}

export function render(model: Model, element: HTMLElement, inbox: Inbox): () => void {
  const receiver = receiverOf(model, inbox);
  const hideStill = document.createElement("style");
  const still = `.${CSS.escape(model.get<string>("_still_id"))}`;
  hideStill.textContent = `${still}, .jp-OutputArea-child:has(${still}) { display: none }`;

  // The static picture stays until there is a trace to show, as no kernel may be left to send one.
  const picture = standIn(model);
  if (picture) element.append(picture);
  let viewer: Viewer | undefined;
  const showSelection = () => viewer?.setSelection(model.get<Span | null>("selection"));
  const mount = () => {
    if (viewer || !(receiver.trace || receiver.error)) return;
    picture?.remove();
    element.append(hideStill);
    viewer = mountViewer(element, receiver, {
      onSelection(span) {
        model.set("selection", span);
        model.save_changes();
      },
      jump: {
        can: (place) => offer(element, "cudaviz:can-jump", place),
        to: (place) => offer(element, "cudaviz:jump", place),
      },
    });
    showSelection();
  };
  const unsubscribe = receiver.subscribe(mount);
  model.on("change:selection", showSelection);
  mount();
  return () => {
    unsubscribe();
    model.off("change:selection", showSelection);
    viewer?.destroy();
    picture?.remove();
    hideStill.remove();
  };
}
