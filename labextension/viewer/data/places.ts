/** Lines of code, and the stacks that lead to them. */

import { entry, holding, type Ids, withRoom } from "./arrays.ts";
import { fileName, partsOf } from "./file-names.ts";
import type { Frame } from "./frame.ts";
import type { Origin, Rows } from "./rows.ts";

export interface Place {
  file: string;
  line?: number;
  /** `In[3]`, `train.py`, or `data/utils.py` where that has a namesake. */
  name: string;
  /** `In[3] line 2` or `train.py line 40`. */
  label: string;
  source?: string;
  /** The notebook cell that the file is, if it is one. */
  cellId?: string;
}

export interface StackFrame extends Place {
  function: string;
  user: boolean;
}

/** Numbers each distinct line of the user's, so that events can be summed by it. -1 is unknown. */
export class Places {
  readonly #stacks: Frame;
  readonly #rows: Rows;
  readonly #lines: { file: string; line?: number }[] = [];
  readonly #ids = new Map<string, number>();
  readonly #stackRows = new Map<number, number>();
  readonly #sites: number[] = [];
  readonly #columns = new Map<Frame, { ids: Ids; filled: number }>();
  readonly #sources = new Map<string, string | undefined>();
  readonly #files = new Map<string | undefined, Rows["files"][number]>();
  /** By bare name, the stacks' files, and whether each is the user's. */
  readonly #namesakes = new Map<string, Map<string, boolean>>();
  readonly #names = new Map<string, string>();
  readonly #indexed = { stacks: 0, sources: 0, files: 0 };

  constructor(stacks: Frame, rows: Rows) {
    this.#stacks = stacks;
    this.#rows = rows;
  }

  get count(): number {
    return this.#lines.length;
  }

  /** The line of each row of a frame. */
  column(frame: Frame): Ids {
    const column = entry(this.#columns, frame, () => ({ ids: new Int8Array(), filled: 0 }));
    if (column.filled === frame.length) return column.ids;
    const stacks = frame.small("stack_id");
    const located = frame.has("file");
    const mostLines = this.count + this.#stacks.length + (located ? frame.length : 0);
    const ids = withRoom(holding(column.ids, mostLines), frame.length);
    for (let row = column.filled; row < frame.length; row++) {
      const file = located ? frame.text("file", row) : undefined;
      if (file !== undefined) ids[row] = this.#intern(file, frame.value("line", row));
      else ids[row] = stacks[row] < 0 ? -1 : this.#siteOf(stacks[row]);
    }
    Object.assign(column, { ids, filled: frame.length });
    return ids;
  }

  /** The name of each file that a stack has. */
  names(): string[] {
    this.#catchUp();
    const files = [...this.#namesakes.values()].flatMap((namesakes) => [...namesakes.keys()]);
    return files.map((file) => this.#describe(file, undefined).name);
  }

  byId(id: number): Place | undefined {
    return id < 0 ? undefined : this.#describe(this.#lines[id].file, this.#lines[id].line);
  }

  of({ file, line, stack_id }: Origin): Place | undefined {
    if (file !== undefined) return this.#describe(file, line);
    return stack_id === undefined ? undefined : this.byId(this.#siteOf(stack_id));
  }

  /** Outermost first. What called the user's code, such as IPython, is left out. */
  stack(id: number | undefined): StackFrame[] {
    this.#catchUp();
    const stacks = this.#stacks;
    const frames: StackFrame[] = [];
    let row = this.#stackRows.get(id ?? -1);
    while (row !== undefined && frames.length < stacks.length) {
      frames.push({
        ...this.#describe(stacks.text("file", row) ?? "?", stacks.value("line", row)),
        function: stacks.text("function", row) ?? "?",
        user: stacks.small("site")[row] === stacks.small("id")[row],
      });
      row = this.#stackRows.get(stacks.small("parent")[row]);
    }
    // An IPython outside site-packages passes for the user's code, so a cell is the surer start.
    const cell = frames.findLastIndex((frame) => this.#files.has(frame.file));
    const outermost = cell < 0 ? frames.findLastIndex((frame) => frame.user) : cell;
    return (outermost < 0 ? frames : frames.slice(0, outermost + 1)).reverse();
  }

  /** The id of each line of the user's in a stack, innermost first. */
  callers(id: number): number[] {
    const [sites, parents] = [this.#stacks.small("site"), this.#stacks.small("parent")];
    const lines: number[] = [];
    for (let stack = id; this.#siteOf(stack) >= 0 && lines.length < this.#stacks.length; ) {
      lines.push(this.#siteOf(stack));
      const site = sites[this.#stackRows.get(stack) ?? -1];
      stack = parents[this.#stackRows.get(site) ?? -1];
    }
    // As in `stack`, nothing that called a cell is the user's.
    const cell = lines.findLastIndex((line) => this.#files.has(this.#lines[line].file));
    return cell < 0 ? lines : lines.slice(0, cell + 1);
  }

  #siteOf(stack: number): number {
    const known = this.#sites[stack];
    if (known !== undefined) return known;
    this.#catchUp();
    const own = this.#stackRows.get(stack);
    if (own === undefined) return -1;
    const row = this.#stackRows.get(this.#stacks.small("site")[own]) ?? -1;
    const file = row < 0 ? undefined : this.#stacks.text("file", row);
    const site = file === undefined ? -1 : this.#intern(file, this.#stacks.value("line", row));
    this.#sites[stack] = site;
    return site;
  }

  #intern(file: string, line: number | undefined): number {
    return entry(this.#ids, `${line}:${file}`, () => this.#lines.push({ file, line }) - 1);
  }

  #describe(file: string, line: number | undefined): Place {
    this.#catchUp();
    const known = this.#files.get(file);
    const name = known?.label ?? entry(this.#names, file, () => this.#nameOf(file));
    const label = line === undefined ? name : `${name} line ${line}`;
    const source = this.#sources.get(`${line}:${file}`)?.trim();
    return { file, line, name, label, source, cellId: known?.cell_id };
  }

  /** A library's file gives way, so that it does not lengthen the name of one of the user's. */
  #nameOf(file: string): string {
    const namesakes = this.#namesakes.get(partsOf(file).at(-1) ?? "") ?? new Map();
    const rivals = [...namesakes].filter(([, isUsers]) => isUsers || namesakes.get(file) === false);
    return fileName(
      file,
      rivals.map(([rival]) => rival),
    );
  }

  #noteFile(row: number): void {
    const file = this.#stacks.text("file", row);
    if (file === undefined) return;
    const isUsers = this.#stacks.small("site")[row] === this.#stacks.small("id")[row];
    const namesakes = entry(this.#namesakes, partsOf(file).at(-1) ?? "", () => new Map());
    if (namesakes.get(file) || namesakes.get(file) === isUsers) return;
    namesakes.set(file, isUsers);
    this.#names.clear();
  }

  #catchUp(): void {
    const indexed = this.#indexed;
    const { sources, files } = this.#rows;
    for (const ids = this.#stacks.small("id"); indexed.stacks < this.#stacks.length; ) {
      this.#noteFile(indexed.stacks);
      this.#stackRows.set(ids[indexed.stacks], indexed.stacks++);
    }
    for (; indexed.sources < sources.length; indexed.sources++) {
      const { file, line, text } = sources[indexed.sources];
      this.#sources.set(`${line}:${file}`, text);
    }
    for (; indexed.files < files.length; indexed.files++) {
      this.#files.set(files[indexed.files].file, files[indexed.files]);
    }
  }
}

export function originOf(frame: Frame, row: number): Origin {
  const stack = frame.small("stack_id")[row];
  return {
    stack_id: stack < 0 ? undefined : stack,
    file: frame.text("file", row),
    line: frame.value("line", row),
  };
}
