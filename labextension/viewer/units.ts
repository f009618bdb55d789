/** Bytes and times as people write them. These agree with cudaviz/_util/units.py. */

import type { Finding } from "./data/rows.ts";
import type { Span } from "./data/trace.ts";

const BINARY_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];
const TIME_UNITS = [
  ["s", 1e9],
  ["ms", 1e6],
  ["µs", 1e3],
  ["ns", 1],
] as const;
// Python rounds a tie, such as 3.125 GiB, to the even digit.
const roundingMode = "halfEven";
const WHOLE = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0, roundingMode });
const THREE = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 3, roundingMode });

export function integer(value: number): string {
  return WHOLE.format(value);
}

function threeFigures(value: number): string {
  // Given a number, Intl would also take 1.015 for a tie, which in binary lies just below one.
  return Math.abs(value) >= 100 ? integer(value) : THREE.format(value.toFixed(20) as `${number}`);
}

function timeUnit(nanoseconds: number) {
  return TIME_UNITS.find(([, scale]) => Math.abs(nanoseconds) >= scale) ?? TIME_UNITS[3];
}

export function bytes(size: number): string {
  let power = 0;
  while (Math.abs(size) >= 1024 ** (power + 1) && power < BINARY_UNITS.length - 1) power++;
  return `${threeFigures(size / 1024 ** power)} ${BINARY_UNITS[power]}`;
}

export function duration(nanoseconds: number): string {
  const [unit, scale] = timeUnit(nanoseconds);
  return `${threeFigures(scale > 1 ? nanoseconds / scale : Math.round(nanoseconds))} ${unit}`;
}

export function count(amount: number, noun: string, plural = `${noun}s`): string {
  return `${integer(amount)} ${amount === 1 ? noun : plural}`;
}

export function percent(share: number): string {
  return share > 0 && share < 0.005 ? "<1%" : `${Math.round(share * 100)}%`;
}

/** What a finding's fix would save, where that is known. */
export function gain({ saves_ns: time, saves_bytes: size }: Finding): string | undefined {
  const gains = [time && duration(time), size && bytes(size)].filter(Boolean);
  return gains.length ? `saves about ${gains.join(" and ")}` : undefined;
}

export function address(addr: number): string {
  return `0x${addr.toString(16)}`;
}

/** `pageable_copy` as `pageable copy`. */
export function words(name: string): string {
  return name.replaceAll("_", " ");
}

/** The kind of a finding or a check, as a title. */
export function kindTitle(kind: string): string {
  return kind === "nan" ? "NaN or infinity" : words(kind.replace(/^oom_/, "out of memory: "));
}

/** A moment, with the digits that tell it from one `resolution` away. */
export function moment(time: number, resolution: number, timed = true): string {
  if (!timed) return `event ${integer(Math.max(time, 0))}`;
  const [unit, scale] = timeUnit(Math.max(Math.abs(time), resolution));
  const digits = Math.ceil(Math.log10(scale / Math.max(resolution, 1)));
  return `${Number((time / scale).toFixed(Math.min(Math.max(digits, 0), 9)))} ${unit}`;
}

export interface Ticks {
  /** Deep zoom counts from here, to keep the labels short. */
  base?: string;
  ticks: { at: number; label: string }[];
}

export function timeTicks([from, to]: Span, most: number, timed: boolean): Ticks {
  const rough = Math.max((to - from) / Math.max(most, 1), 1);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * ([1, 2, 5].find((factor) => factor * power >= rough) ?? 10);
  const coarse = 10 ** Math.ceil(Math.log10(to - from));
  const base = timed && from > 1000 * step ? Math.floor(from / coarse) * coarse : 0;
  const ticks = [];
  for (let at = Math.ceil(from / step) * step; at <= to; at += step) {
    const label = !timed ? integer(at + 0) : at === base ? "0" : moment(at - base, step);
    ticks.push({ at, label: base ? `+${label}` : label });
  }
  return { base: base ? moment(base, coarse) : undefined, ticks };
}

/** Two to four round sizes up to `top`. */
export function byteTicks(top: number): number[] {
  const step = 2 ** Math.max(Math.floor(Math.log2(top / 2)), 0);
  return Array.from({ length: Math.floor(top / step) }, (_, index) => (index + 1) * step);
}
