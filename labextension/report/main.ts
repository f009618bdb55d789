/** The report's adapter: the trace is in the page. */

import { fromBase64, mountViewer, Receiver } from "../viewer/index.tsx";

const [element, data] = ["cudaviz", "cudaviz-trace"].map((id) => document.getElementById(id));
if (element && data) {
  const receiver = new Receiver();
  element.replaceChildren();
  mountViewer(element, receiver);
  receiver.load(fromBase64(data.textContent ?? ""));
  data.remove();
}
