/** Where the lines of a text that ran are now, after edits. */

import { entry } from "../viewer/data/arrays.ts";

/**
 * For each line of `before`, from 0, its index in `now`. A line that has changed has none. Nor has
 * one of several that read the same if their number has changed, unless `followed` knows it.
 */
export function matchLines(
  before: string[],
  now: string[],
  followed: (number | undefined)[] = [],
): (number | undefined)[] {
  const [was, is] = [indicesByText(before), indicesByText(now)];
  return before.map((line, index) => {
    const [earlier = [], later = []] = [was, is].map((each) => each.get(line.trimEnd()));
    if (earlier.length === later.length) return later[earlier.indexOf(index)];
    return later.find((each) => each === followed[index]);
  });
}

function indicesByText(lines: string[]): Map<string, number[]> {
  const indices = new Map<string, number[]>();
  for (const [index, line] of lines.entries()) entry(indices, line.trimEnd(), () => []).push(index);
  return indices;
}
