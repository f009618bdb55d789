import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import type { Session } from "../session.ts";
import { count } from "../units.ts";
import { KEYS } from "./gestures.ts";

const HINTS = ["Drag to select", "Ctrl + wheel to zoom", "Shift + drag to pan"];

export function Toolbar({ session }: { session: Session }) {
  const { state, search, receiver, trace, options } = session;
  const { selection } = state;
  const matches = useMemo(() => search?.launches(), [search]);
  const launches = trace.frame("launches").length;
  return (
    <div class="toolbar">
      {!options.compact && (
        <input
          type="search"
          aria-label="Search"
          placeholder={launches ? "Search kernels and lines" : "Search lines"}
          value={state.query}
          onInput={(event) => session.set({ query: event.currentTarget.value })}
        />
      )}
      <span class="muted hint" role="status">
        {matches !== undefined && launches
          ? `${count(matches, "launch matches", "launches match")}`
          : !options.compact && HINTS.map((hint) => <span key={hint}>{hint}</span>)}
      </span>
      {selection && (
        <button type="button" onClick={() => session.zoomTo(selection)}>
          Zoom to selection
        </button>
      )}
      <button type="button" aria-label="Zoom out" onClick={() => session.zoomBy(2)}>
        −
      </button>
      <button type="button" aria-label="Zoom in" onClick={() => session.zoomBy(0.5)}>
        +
      </button>
      <button type="button" disabled={!state.zoom} onClick={() => session.set({ zoom: null })}>
        {receiver.live ? "Follow" : "Show all"}
      </button>
      <Keys />
    </div>
  );
}

/** Esc closes the list wherever the focus is, and so does a click beside it. */
function Keys() {
  const ref = useRef<HTMLDetailsElement>(null);
  const [isOpen, setOpen] = useState(false);
  useLayoutEffect(() => {
    const details = ref.current;
    if (!isOpen || !details) return;
    details.querySelector("dl")?.scrollIntoView({ block: "nearest" });
    const listening = new AbortController();
    const options = { capture: true, signal: listening.signal };
    const onKey = (event: KeyboardEvent) => {
      if (event.key !== "Escape") return;
      event.stopPropagation();
      setOpen(false);
    };
    window.addEventListener("keydown", onKey, options);
    window.addEventListener(
      "pointerdown",
      (event) => setOpen(event.composedPath().includes(details)),
      options,
    );
    return () => listening.abort();
  }, [isOpen]);
  const toggle = (event: Event) => {
    event.preventDefault();
    setOpen(!isOpen);
  };
  return (
    <details ref={ref} class="keys" open={isOpen}>
      {/* biome-ignore lint/a11y/noStaticElementInteractions: a summary is a button already */}
      <summary aria-label="Keys" onClick={toggle}>
        ?
      </summary>
      <dl>
        {KEYS.map(([keys, effect]) => (
          <div key={keys}>
            <dt>{keys}</dt>
            <dd>{effect}</dd>
          </div>
        ))}
      </dl>
    </details>
  );
}
