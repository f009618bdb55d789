/** Bundles each adapter with esbuild. build.py runs this. */

import { existsSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { type BuildOptions, build } from "esbuild";

const STATIC = "../cudaviz/views/static";

const shared = {
  bundle: true,
  minify: true,
  metafile: true,
  target: "es2022",
  legalComments: "eof",
  loader: { ".css": "text" },
  define: { global: "globalThis" },
  logLevel: "warning",
} satisfies BuildOptions;

const bundles: BuildOptions[] = [
  { entryPoints: ["report/main.ts"], outfile: `${STATIC}/report.js`, format: "iife" },
  { entryPoints: ["widget/library.ts"], outfile: `${STATIC}/library.js`, format: "esm" },
  { entryPoints: ["widget/loader.ts"], outfile: `${STATIC}/widget.js`, format: "esm" },
  {
    entryPoints: ["lab/index.ts"],
    outdir: "build",
    format: "esm",
    splitting: true,
    external: ["@jupyterlab/*", "@lumino/*", "@codemirror/*"],
  },
];

function notice(folder: string): string {
  const { name, version, license } = JSON.parse(readFileSync(`${folder}/package.json`, "utf8"));
  const file = readdirSync(folder).find((entry) => /^licen[cs]e/i.test(entry));
  const text = file ? readFileSync(`${folder}/${file}`, "utf8").trim() : `Licence: ${license}`;
  return `${name} ${version}\n\n${text}\n`;
}

const folders = new Set<string>();
for (const options of bundles) {
  const { metafile } = await build({ ...options, ...shared });
  for (const input of Object.keys(metafile?.inputs ?? {})) {
    const folder = /^.*node_modules\/(@[^/]+\/)?[^/]+/.exec(input)?.[0];
    if (folder && existsSync(folder)) folders.add(folder);
  }
}
const notices = [...folders]
  .sort()
  .map(notice)
  .join(`\n${"-".repeat(72)}\n`);
writeFileSync(`${STATIC}/THIRD_PARTY_LICENSES.txt`, notices);

// A report travels alone, so it carries the notices with it.
const report = readFileSync(`${STATIC}/report.js`, "utf8");
if (/<\/script|<!--/i.test(report + notices)) throw new Error("report.js would end its own tag.");
writeFileSync(`${STATIC}/report.js`, `${report}/*\n${notices.replaceAll("*/", "* /")}*/\n`);
