import assert from "node:assert/strict";
import { test } from "node:test";
import { Model } from "../viewer/data/model.ts";
import { type Span, Trace } from "../viewer/data/trace.ts";
import { Pixels, Track } from "../viewer/data/track.ts";
import { packet, seeded } from "./packets.ts";

const EVENTS = 60_000;
const SPANS: Span[] = [
  [-1000, 7_000_000],
  [1_000_003, 3_500_000],
  [2_000_000, 2_030_000],
];
const WIDTH = 40;

test("each pixel of memory has the highest and the lowest total of its time", () => {
  const random = seeded(1);
  const times = Array.from({ length: EVENTS }, (_, row) => 100 * row);
  const changes = times.map(() => Math.round((random() - 0.5) * (random() < 0.001 ? 1e6 : 100)));
  const batch = (from: number, to: number) => ({
    allocator: {
      time_ns: times.slice(from, to),
      action: changes.slice(from, to).map((change) => (change < 0 ? "free_completed" : "alloc")),
      bytes: changes.slice(from, to).map(Math.abs),
    },
  });
  const trace = new Trace(packet(batch(0, 20_001)));
  const model = new Model(trace);
  model.memory("device")?.used.reduce(SPANS[0], WIDTH);
  trace.append(packet(batch(20_001, EVENTS)));

  const totals = [0];
  for (const [row, change] of changes.entries()) totals.push(totals[row] + change);
  const stepAt = (time: number) => times.filter((at) => at <= time).length;
  for (const [from, to] of SPANS) {
    const reduced = model.memory("device")?.used.reduce([from, to], WIDTH);
    assert.ok(reduced);
    for (let x = 0; x < WIDTH; x++) {
      const [first, last] = [x, x + 1].map((edge) => stepAt(from + (edge * (to - from)) / WIDTH));
      const inside = totals.slice(first, last + 1);
      assert.equal(reduced.highs[x], Math.max(...inside));
      assert.equal(reduced.lows[x], Math.min(...inside));
      assert.equal(totals[reduced.peaks[x]], reduced.highs[x]);
    }
  }
});

function randomTrack(seed: number) {
  const random = seeded(seed);
  const [starts, ends] = [new Float64Array(EVENTS), new Float64Array(EVENTS)];
  for (let row = 0, time = 0; row < EVENTS; row++) {
    starts[row] = time + (random() < 0.0001 ? 400_000 : 1 + 50 * random());
    time = starts[row] + (random() < 0.0001 ? 100_000 : 50 * random());
    ends[row] = time;
  }
  const track = new Track("launches", "work", () => [starts, ends]);
  // A live recording's rows come in batches, and not quite in order.
  for (let row = 0; row < EVENTS; row++) {
    track.add(row ^ 1);
    if (row % 25_000 === 0) new Pixels([track], SPANS[0], WIDTH);
  }
  return { starts, ends, track };
}

test("each pixel of a lane has the span that covers most of it, and its busy share", () => {
  const { starts, ends, track } = randomTrack(2);
  for (const [from, to] of SPANS) {
    const pixels = new Pixels([track], [from, to], WIDTH);
    const each = (to - from) / WIDTH;
    for (let x = 0; x < WIDTH; x++) {
      const [left, right] = [from + x * each, from + (x + 1) * each];
      const shares = starts.map(
        (start, row) => Math.max(Math.min(ends[row], right) - Math.max(start, left), 0) / each,
      );
      const most = shares.reduce((a, b) => Math.max(a, b));
      assert.equal(pixels.tracks[x], most ? 0 : -1);
      assert.ok(!most || most - shares[pixels.winners[x]] < 1e-9);
      assert.ok(Math.abs(pixels.busy[x] - shares.reduce((a, b) => a + b)) < 1e-6);
    }
  }
});

test("a match wins its pixel, however short it is", () => {
  const { track } = randomTrack(3);
  const pixels = new Pixels([track], SPANS[0], WIDTH, () => (row) => row === 12_345);
  assert.ok(pixels.runs().some((run) => run.row === 12_345));
});
