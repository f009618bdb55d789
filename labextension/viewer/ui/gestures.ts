/** Mouse and keyboard on the time views. */

import { useLayoutEffect, useRef, useState } from "preact/hooks";
import type { Span } from "../data/trace.ts";
import { describe } from "../describe.ts";
import type { Session } from "../session.ts";
import { type Cursor, MEMORY, NOWHERE, type Scale } from "./scale.ts";
import type { Part } from "./sight.ts";

export const KEYS: [keys: string, effect: string][] = [
  ["Drag", "select a span of time"],
  ["Click a cell or range", "select it"],
  ["Shift + drag, A, D, ←, →", "pan"],
  ["Ctrl + wheel, W, S, +, −", "zoom"],
  ["Z", "zoom to the selection"],
  ["Double click a cell or range", "zoom to it"],
  ["Double click, F", "show everything, or follow"],
  [", . ↑ ↓", "move the cursor"],
  ["Click, Enter", "pick an event or a moment"],
  ["[ ]", "start or end the selection at the cursor"],
  ["Esc", "close this list, or clear"],
];
const DRAG_PIXELS = 4;
/** The page waits this long before it scrolls, or a double click would end somewhere else. */
const DOUBLE_CLICK_MS = 350;

interface Surface {
  session: Session;
  scale: Scale;
  /** The width of the labels, left of the time axis. */
  gutter: number;
  lanes: number;
  /** Returns what that opened. */
  pick(cursor: Cursor): Part[];
}

export function useGestures({ session, scale, gutter, lanes, pick }: Surface) {
  const ref = useRef<HTMLDivElement>(null);
  const drag = useRef<{ from: Cursor; scale: Scale; pans: boolean; moved: boolean }>(null);
  const [cursor, setCursor] = useState<Cursor | null>(null);
  const [dragged, setDragged] = useState<Span | null>(null);
  const [opened, setOpened] = useState<Part[]>([]);
  useLayoutEffect(() => {
    if (!opened.length) return;
    const timer = setTimeout(() => {
      session.seek(...opened);
      setOpened([]);
    }, DOUBLE_CLICK_MS);
    return () => clearTimeout(timer);
  }, [opened]);
  const xOf = (event: MouseEvent) =>
    Math.floor(event.clientX - (ref.current?.getBoundingClientRect().left ?? 0) - gutter);
  const clamp = (x: number) => Math.min(Math.max(x, 0), scale.width - 1);

  function cursorOf(event: MouseEvent): Cursor | null {
    const x = xOf(event);
    const target = event.target as HTMLElement;
    if (x < 0 || x >= scale.width || target.closest(".legend")) return null;
    const lane = target.closest<HTMLElement>("[data-lane]")?.dataset.lane;
    return { x, lane: lane === "memory" ? MEMORY : Number(lane ?? NOWHERE) };
  }

  // Not a JSX handler: only a listener that is not passive can keep the page from zooming.
  useLayoutEffect(() => {
    const element = ref.current;
    const onWheel = (event: WheelEvent) => {
      const perPixel = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 30;
      const [dx, dy] = [event.deltaX * perPixel, event.deltaY * perPixel];
      if (event.ctrlKey || event.metaKey) {
        const turn = Math.min(Math.max(dy, -50), 50);
        session.zoomBy(Math.exp(turn / 120), clamp(xOf(event)) / scale.width);
      } else if (event.shiftKey || Math.abs(dx) > Math.abs(dy)) {
        session.panBy((dx || dy) / scale.width);
      } else return;
      event.preventDefault();
    };
    element?.addEventListener("wheel", onWheel, { passive: false });
    return () => element?.removeEventListener("wheel", onWheel);
  }, [scale.width, gutter]);

  function onPointerDown(event: PointerEvent) {
    const from = cursorOf(event);
    setOpened([]);
    if (!from || event.button > 1) return;
    const pans = event.shiftKey || event.button === 1 || from.lane === NOWHERE;
    drag.current = { from, scale, pans, moved: false };
    ref.current?.setPointerCapture(event.pointerId);
  }

  function onPointerMove(event: PointerEvent) {
    const held = drag.current;
    if (!held) return setCursor(cursorOf(event));
    const x = xOf(event);
    held.moved ||= Math.abs(x - held.from.x) >= DRAG_PIXELS;
    if (!held.moved) return;
    setCursor(null);
    if (held.pans) {
      const shift = held.from.x - x;
      session.zoomTo([held.scale.time(shift), held.scale.time(shift + scale.width)]);
    } else setDragged(ordered(held.scale.time(held.from.x), scale.time(clamp(x))));
  }

  function onPointerUp(event: PointerEvent) {
    const held = drag.current;
    onPointerCancel();
    if (held && !held.moved) setOpened(pick(held.from));
    else if (held && !held.pans) {
      session.select(ordered(held.scale.time(held.from.x), scale.time(clamp(xOf(event)))));
    }
  }

  function onPointerCancel() {
    drag.current = null;
    setDragged(null);
  }

  function onKeyDown(event: KeyboardEvent) {
    if (event.target !== ref.current || event.ctrlKey || event.metaKey || event.altKey) return;
    const at = cursor ?? { x: Math.floor(scale.width / 2), lane: MEMORY };
    const { selection } = session.state;
    const move = (dx: number, dy: number) =>
      setCursor({ x: clamp(at.x + dx), lane: Math.min(Math.max(at.lane + dy, MEMORY), lanes - 1) });
    const actions: [keys: string, action: () => void][] = [
      ["w + =", () => session.zoomBy(1 / 1.5, at.x / scale.width)],
      ["s - _", () => session.zoomBy(1.5, at.x / scale.width)],
      ["a arrowleft", () => session.panBy(-0.2)],
      ["d arrowright", () => session.panBy(0.2)],
      ["f 0", () => session.set({ zoom: null })],
      ["z", () => selection && session.zoomTo(selection)],
      [",", () => move(-8, 0)],
      [".", () => move(8, 0)],
      ["arrowup", () => move(0, -1)],
      ["arrowdown", () => move(0, 1)],
      ["enter", () => session.seek(...pick(at))],
      ["[", () => session.select(ordered(scale.time(at.x), selection?.[1] ?? scale.span[1]))],
      ["]", () => session.select(ordered(selection?.[0] ?? scale.span[0], scale.time(at.x)))],
      ["escape", clear],
    ];
    const action = actions.find(([keys]) => keys.split(" ").includes(event.key.toLowerCase()));
    if (!action || (event.key === "Enter" && event.shiftKey)) return;
    action[1]();
    event.preventDefault();
    event.stopPropagation();
  }

  function onDblClick() {
    setOpened([]);
    const { item } = session.state;
    if (cursor && cursor.lane >= 0 && item?.frame === "ranges") {
      session.reveal(describe(session.model, item).span);
    } else session.set({ zoom: null });
  }

  function clear() {
    setCursor(null);
    session.set({ item: null, moment: null, finding: null });
    session.select(null);
  }

  const handlers = {
    ref,
    onPointerDown,
    onPointerMove,
    onPointerUp,
    onPointerCancel,
    onPointerLeave: () => setCursor(null),
    onDblClick,
    onKeyDown,
  };
  return {
    cursor: cursor && { ...cursor, x: clamp(cursor.x) },
    dragged,
    isSeeking: opened.length > 0,
    handlers,
  };
}

function ordered(a: number, b: number): Span {
  return a <= b ? [a, b] : [b, a];
}
