import type { Place } from "../viewer/data/places.ts";

/**
 * Where a recorded line is in a text, from 0. The text may have been edited since, so the nearest
 * line with the same content wins.
 */
export function lineNow(
  text: string,
  { line = 1, source }: Pick<Place, "line" | "source">,
): number {
  const lines = text.split("\n");
  const was = line - 1;
  const same = lines.flatMap((each, index) => (each.trim() === source?.trim() ? [index] : []));
  same.sort((a, b) => Math.abs(a - was) - Math.abs(b - was) || b - a);
  return same[0] ?? Math.max(Math.min(was, lines.length - 1), 0);
}
