/** Scrolls the page to what a click has opened. */

/** Each part that can be sought, by its selector. */
const PARTS = {
  finding: ".viewer > .findings .finding.open",
  charts: ".timeline",
  details: ".details",
  failure: ".card.failure.blamed",
  tabs: ".tabs",
  remark: ".source .in-place[open]",
  block: ".picked-block",
};

export type Part = keyof typeof PARTS;

/** Moves no further than it must. Where the parts do not all fit, the first wins. */
export function bringIntoSight(root: ParentNode, parts: Part[]): void {
  for (const part of parts.toReversed()) {
    const element = root.querySelector(PARTS[part]);
    element?.scrollIntoView({ block: "nearest" });
    // Of a part that is taller than the window, that may have shown only the end.
    element?.firstElementChild?.scrollIntoView({ block: "nearest" });
  }
}
