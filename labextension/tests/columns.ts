/** Prints every column that the viewer reads from the packets in these files. */

import { readFileSync } from "node:fs";
import { readPacket } from "../viewer/data/column-codec.ts";
import { Frame } from "../viewer/data/frame.ts";

const printed = [];
for (const path of process.argv.slice(2)) {
  const packet = await readPacket(readFileSync(path));
  const columns: Record<string, unknown[]> = {};
  for (const [frameName, encoded] of Object.entries(packet.frames)) {
    const frame = new Frame();
    frame.append(packet, encoded);
    for (const [name, column] of Object.entries(encoded.columns)) {
      columns[`${frameName}.${name}`] = Array.from({ length: frame.length }, (_, row) =>
        column?.labels ? frame.text(name, row) : frame.wide(name)[row],
      );
    }
  }
  printed.push({ columns, rows: packet.rows, short_names: packet.short_names });
}
console.log(JSON.stringify(printed));
