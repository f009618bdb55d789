import assert from "node:assert/strict";
import { test } from "node:test";
import { PALETTES } from "../viewer/theme.ts";

type Matrix = number[][];

// How each kind of dichromat sees linear RGB, after Machado, Oliveira and Fernandes (2009).
const SIGHTS: Record<string, Matrix> = {
  protanopia: [
    [0.152286, 1.052583, -0.204868],
    [0.114503, 0.786281, 0.099216],
    [-0.003882, -0.048116, 1.051998],
  ],
  deuteranopia: [
    [0.367322, 0.860646, -0.227968],
    [0.280085, 0.672501, 0.047413],
    [-0.01182, 0.04294, 0.968881],
  ],
  tritanopia: [
    [1.255528, -0.076749, -0.178779],
    [-0.078411, 0.930809, 0.147602],
    [0.004733, 0.691367, 0.3039],
  ],
};
const TO_CONES = [
  [0.41222, 0.53633, 0.05145],
  [0.2119, 0.6807, 0.1074],
  [0.0883, 0.28172, 0.62998],
];
const TO_OKLAB = [
  [0.21045, 0.79362, -0.00407],
  [1.978, -2.42859, 0.45059],
  [0.0259, 0.78277, -0.80868],
];
/** In Oklab, where 0.02 is just noticeable. */
const APART = 0.05;

function times(matrix: Matrix, vector: number[]): number[] {
  return matrix.map((row) => row.reduce((sum, weight, i) => sum + weight * vector[i], 0));
}

function seen(colour: string, sight: Matrix): number[] {
  const linear = [1, 3, 5]
    .map((at) => Number.parseInt(colour.slice(at, at + 2), 16) / 255)
    .map((value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4));
  const clamped = times(sight, linear).map((value) => Math.min(Math.max(value, 0), 1));
  return times(TO_OKLAB, times(TO_CONES, clamped).map(Math.cbrt));
}

function confusable(colours: string[]): string[] {
  const pairs = colours.flatMap((a, index) => colours.slice(index + 1).map((b) => [a, b]));
  return Object.entries(SIGHTS).flatMap(([name, sight]) =>
    pairs.flatMap((pair) => {
      const [a, b] = pair.map((colour) => seen(colour, sight));
      const distance = Math.hypot(...a.map((value, i) => value - b[i]));
      return distance < APART ? [`${pair.join(" and ")} with ${name}`] : [];
    }),
  );
}

for (const [theme, palette] of Object.entries(PALETTES)) {
  test(`colours that share a chart stay apart for the colour-blind, in the ${theme} theme`, () => {
    const { bands, rest, reserved, kernels, copy, failure, wait, compile, call } = palette;
    const groups = [
      [...bands, rest, reserved],
      [copy, wait, compile, call, palette.driver],
      Object.values(palette.parts) as string[],
      ...kernels.map((kernel) => [kernel, copy, failure]),
    ];
    assert.deepEqual(groups.flatMap(confusable), []);
  });
}
