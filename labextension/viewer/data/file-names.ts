/** What to call files of one name. This agrees with `file_name` in cudaviz/trace/stacks.py. */

export function partsOf(file: string): string[] {
  return file.split(/[/\\]/);
}

/** The end of a path, with as many folders as tell it from the others. */
export function fileName(file: string, others: Iterable<string>): string {
  const parts = partsOf(file);
  const end = (of: string[], length: number) => of.slice(-length).join("/");
  const rivals = [...others].filter((other) => other !== file).map(partsOf);
  let length = 1;
  const isShared = () => rivals.some((rival) => end(rival, length) === end(parts, length));
  while (length < parts.length && isShared()) length++;
  return end(parts, length) || file;
}
