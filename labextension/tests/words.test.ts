import assert from "node:assert/strict";
import { test } from "node:test";
import { timeTicks } from "../viewer/units.ts";

test("ticks are round, and count from a base when zoomed far in", () => {
  const labels = (from: number, to: number) => {
    const { base, ticks } = timeTicks([from, to], 3, true);
    return [base, ...ticks.map((tick) => tick.label)];
  };
  assert.deepEqual(labels(0, 25e6), [undefined, "0", "10 ms", "20 ms"]);
  assert.deepEqual(labels(61e9 + 500, 61e9 + 3000), ["61 s", "+1 µs", "+2 µs", "+3 µs"]);
});
