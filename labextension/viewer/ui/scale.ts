import type { Span } from "../data/trace.ts";

/** The time axis that every view shares. */
export class Scale {
  readonly span: Span;
  readonly width: number;

  constructor(span: Span, width: number) {
    this.span = span;
    this.width = width;
  }

  /** The time that one pixel covers. */
  get resolution(): number {
    return (this.span[1] - this.span[0]) / this.width;
  }

  x(time: number): number {
    return (time - this.span[0]) / this.resolution;
  }

  time(x: number): number {
    return this.span[0] + x * this.resolution;
  }

  /** Where a span lies, cut to the view. Undefined if it is out of sight. */
  box([from, to]: Span): { left: string; width: string } | undefined {
    const [left, right] = [Math.max(this.x(from), 0), Math.min(this.x(to), this.width)];
    return right < left
      ? undefined
      : { left: `${left}px`, width: `${Math.max(right - left, 1)}px` };
  }
}

/** Where the user is pointing: a pixel, and a lane's index or MEMORY. */
export interface Cursor {
  x: number;
  lane: number;
}

export const MEMORY = -1;
export const NOWHERE = -2;
