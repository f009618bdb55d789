/** What each line cost, at the right edge of an editor. The figures follow their lines. */

import {
  type Extension,
  MapMode,
  RangeSet,
  StateEffect,
  StateField,
  type Text,
  type Transaction,
} from "@codemirror/state";
import { EditorView, GutterMarker, gutter } from "@codemirror/view";
import { FIGURES, type Figure, type Figures } from "../viewer/data/source.ts";
import { bytes, duration, percent } from "../viewer/units.ts";
import { element } from "./dom.ts";
import { matchLines } from "./tracked-lines.ts";

/** A cell's text as it ran, and its figures by line number. */
export interface Ran {
  text: string;
  lines: Record<number, Partial<Figures>>;
  /** Of the whole run. */
  totals: Figures;
}

const KINDS = {
  host_ns: { least: 5e6, format: duration, label: "host", noun: "host time" },
  gpu_ns: { least: 1e4, format: duration, label: "GPU", noun: "GPU time" },
  peak_bytes: { least: 2 ** 16, format: bytes, label: "", noun: "new memory at the peak" },
} satisfies Record<Figure, object>;
const LEAST_SHARE = 0.02;

interface Placed {
  ran: Ran;
  /** For each line that ran, from 0, its index in the editor. */
  indices: (number | undefined)[];
}

const show = StateEffect.define<Ran | null>();
const placed = StateField.define<Placed | null>({
  create: () => null,
  update(value, change) {
    const effect = change.effects.findLast((each) => each.is(show));
    if (effect) return effect.value && place(effect.value, change.newDoc);
    return value && change.docChanged
      ? place(value.ran, change.newDoc, follow(value, change))
      : value;
  },
});

function place(ran: Ran, text: Text, followed?: Placed["indices"]): Placed {
  return { ran, indices: matchLines(ran.text.split("\n"), text.toJSON(), followed) };
}

/** Each line goes where its first character went. */
function follow({ indices }: Placed, { startState, changes, newDoc }: Transaction) {
  return indices.map((index) => {
    if (index === undefined) return undefined;
    const at = changes.mapPos(startState.doc.line(index + 1).from, 1, MapMode.TrackAfter);
    return at === null ? undefined : newDoc.lineAt(at).number - 1;
  });
}

function isWorthShowing({ totals }: Ran, figure: Figure, amount: number): boolean {
  return amount >= Math.max(KINDS[figure].least, LEAST_SHARE * totals[figure]);
}

class Marker extends GutterMarker {
  readonly #ran: Ran;
  readonly #figure: Figure;
  readonly #amount: number;

  constructor(ran: Ran, figure: Figure, amount: number) {
    super();
    [this.#ran, this.#figure, this.#amount] = [ran, figure, amount];
  }

  override eq(other: Marker): boolean {
    return this.#ran === other.#ran && this.#amount === other.#amount;
  }

  override toDOM(): Node {
    const [ran, figure, amount] = [this.#ran, this.#figure, this.#amount];
    const { format, label, noun } = KINDS[figure];
    const share = amount / ran.totals[figure];
    const made = element("span", "", `${format(amount)} ${label}`.trim());
    made.style.setProperty("--share", `${100 * share}%`);
    made.title = `${percent(share)} of the run's ${noun}, with what this line calls`;
    return made;
  }
}

function markers({ state }: EditorView, figure: Figure): RangeSet<GutterMarker> {
  const now = state.field(placed);
  if (!now) return RangeSet.empty;
  // A cell magic's line would only repeat the total of its body.
  const [lines, texts] = [Object.entries(now.ran.lines), now.ran.text.split("\n")];
  const body = lines.filter(([number]) => !texts[Number(number) - 1]?.startsWith("%%"));
  const ranges = (body.length ? body : lines).flatMap(([number, { [figure]: amount = 0 }]) => {
    const index = now.indices[Number(number) - 1];
    if (index === undefined || !isWorthShowing(now.ran, figure, amount)) return [];
    return new Marker(now.ran, figure, amount).range(state.doc.line(index + 1).from);
  });
  return RangeSet.of(ranges, true);
}

/** A cell's toolbar lies on the end of its first line, and makes way for figures there. */
const makeWay = EditorView.updateListener.of(({ view, geometryChanged, transactions }) => {
  if (!geometryChanged && !transactions.length) return;
  const isInTheWay = FIGURES.some((figure) => {
    const first = markers(view, figure).iter();
    return first.value && first.from === 0;
  });
  const width = isInTheWay && view.dom.querySelector(".cm-gutters-after")?.clientWidth;
  const cell = view.dom.closest<HTMLElement>(".jp-Cell");
  cell?.style.setProperty("--cudaviz-in-the-corner", `${width || 0}px`);
});

// On the right, so that figures which come and go do not move the code.
const margin: Extension = [
  placed,
  makeWay,
  FIGURES.map((figure) =>
    gutter({
      class: `cudaviz-margin cudaviz-${figure}`,
      side: "after",
      markers: (view) => markers(view, figure),
    }),
  ),
];

/** An editor gets the margin only once it has something to show there. */
export function showInMargin(view: EditorView, ran: Ran | null): void {
  const now = view.state.field(placed, false);
  if (JSON.stringify(now?.ran ?? null) === JSON.stringify(ran)) return;
  if (now === undefined) view.dispatch({ effects: StateEffect.appendConfig.of(margin) });
  view.dispatch({ effects: show.of(ran) });
}
