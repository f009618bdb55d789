import type { PlotData } from "./plot.tsx";

/** A staircase with a corner only where its height on the screen changes. */
export function stairs(values: ArrayLike<number>, unit: number, style: object): PlotData[number] {
  const x: number[] = [];
  const y: number[] = [];
  for (let pixel = 0; pixel < values.length; pixel++) {
    const height = Math.ceil(values[pixel] / unit);
    if (height === y.at(-1)) continue;
    x.push(pixel);
    y.push(height);
  }
  x.push(values.length);
  y.push(y[y.length - 1]);
  const line = { shape: "hv", width: 0, simplify: false, ...(style as { line?: object }).line };
  return { type: "scatter", mode: "lines", x, y, ...style, line } as PlotData[number];
}
