import type { ComponentChildren } from "preact";
import { useMemo, useState } from "preact/hooks";
import { useFirst } from "./parts.tsx";

export interface Column<T> {
  title: string;
  /** What the column sorts by. Undefined is unknown. */
  value(row: T): string | number | undefined;
  /** Makes this a column of numbers. */
  format?(value: number): string;
  cell?(row: T): ComponentChildren;
  /** Takes the spare width, and cuts long text short. */
  wide?: boolean;
  /** Draws each value's share of the largest. */
  bar?: boolean;
  /** Left out where the viewer is narrow. */
  spare?: boolean;
  /** Left out where the viewer has fewer pixels than this, for a table of many columns. */
  needs?: 1000 | 1200;
  /** Says what the column means, to whoever points at its title. */
  hint?: string;
}

interface Props<T> {
  rows: T[];
  columns: Column<T>[];
  /** The title of the column to sort by at first, largest first. */
  sortBy?: string;
  onPick?(row: T): void;
  matches?(row: T): boolean;
}

export function Table<T>({ rows, columns, sortBy, onPick, matches }: Props<T>) {
  const [order, setOrder] = useState<{ title?: string; sign: number }>();
  const { title, sign } = order ?? { title: sortBy, sign: -1 };
  const sorted = useMemo(() => {
    const column = columns.find((other) => other.title === title);
    if (!column) return rows;
    const keyed = rows.map((row) => ({ row, key: column.value(row) }));
    return keyed.sort((a, b) => compare(a.key, b.key, sign)).map(({ row }) => row);
  }, [rows, title, sign]);
  // What a search finds comes first, so that it is in sight.
  const found = matches
    ? [...sorted.filter(matches), ...sorted.filter((row) => !matches(row))]
    : sorted;
  const [shown, more] = useFirst(found, 10);
  const largest = useMemo(
    () =>
      columns.map(({ bar, value }) =>
        bar ? rows.reduce((most, row) => Math.max(most, Number(value(row) ?? 0)), 0) : 0,
      ),
    [rows],
  );
  const sort = (column: Column<T>) =>
    setOrder({
      title: column.title,
      sign: column.title === title ? -sign : column.format ? -1 : 1,
    });
  const kind = (column: Column<T>) =>
    `${column.format ? "number" : column.wide ? "wide" : ""} ${column.spare ? "spare" : column.needs ? `needs-${column.needs}` : ""}`;
  return (
    <div class="table">
      <table>
        <thead>
          <tr>
            {columns.map((column) => (
              <th
                key={column.title}
                class={kind(column)}
                aria-sort={column.title !== title ? "none" : sign > 0 ? "ascending" : "descending"}
              >
                <button type="button" title={column.hint} onClick={() => sort(column)}>
                  {column.title}
                </button>
              </th>
            ))}
          </tr>
        </thead>
        <tbody>
          {shown.map((row, index) => (
            <tr
              key={index}
              class={matches?.(row) ? "match" : ""}
              tabIndex={onPick && 0}
              onClick={() => onPick?.(row)}
              onKeyDown={(event) => event.key === "Enter" && onPick?.(row)}
            >
              {columns.map((column, at) => {
                const value = column.value(row);
                const text = typeof value === "number" ? column.format?.(value) : value;
                const share = largest[at] ? `${(100 * Number(value ?? 0)) / largest[at]}%` : "0%";
                return (
                  <td
                    key={column.title}
                    class={`${kind(column)} ${column.bar ? "share" : ""} ${value ? "" : "muted"}`}
                    style={column.bar ? { "--share": share } : undefined}
                    title={column.wide ? text : undefined}
                  >
                    {column.cell?.(row) ?? text ?? "–"}
                  </td>
                );
              })}
            </tr>
          ))}
        </tbody>
      </table>
      {more}
    </div>
  );
}

const collator = new Intl.Collator("en", { numeric: true });

/** Unknown values come last in either direction. */
function compare(a: string | number | undefined, b: string | number | undefined, sign: number) {
  if (a === undefined || b === undefined) return Number(a === undefined) - Number(b === undefined);
  return sign * (typeof a === "number" ? a - Number(b) : collator.compare(a, String(b)));
}
