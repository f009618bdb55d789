/** Colours. After Okabe and Ito's, and kept apart for the colour-blind by tests/palette.test.ts. */

export type Theme = "light" | "dark";

export interface Palette {
  background: string;
  ink: string;
  /** For lines of code in the memory views, and for parts of the ledger. */
  bands: string[];
  kernels: string[];
  rest: string;
  reserved: string;
  copy: string;
  wait: string;
  compile: string;
  driver: string;
  /** For the lines that the host's threads run. */
  samples: string[];
  /** For the parts of the account of time. */
  parts: Partial<Record<string, string>>;
  peak: Partial<Record<string, string>>;
  call: string;
  range: string;
  failure: string;
  faded: string;
}

const SHARED = {
  bands: ["#4c94d6", "#eda73b", "#3cb394", "#b978af", "#8fd0f0", "#d9cf5a", "#969bfa"],
  kernels: ["#5ba3e0", "#4dbb9e", "#8fd0f0", "#9d95e3", "#9fd3a8", "#7fb2c4"],
  copy: "#eda73b",
  wait: "#d796c0",
  compile: "#d9cf5a",
  driver: "#e8775a",
  samples: ["#c9b9a5", "#e0d3c0", "#b5a591"],
  parts: {
    kernel: "#5ba3e0",
    copy: "#eda73b",
    host: "#c9b9a5",
    launch: "#78e8d0",
    compile: "#e6e070",
    allocate: "#e8775a",
    start_up: "#b978af",
  },
  peak: { in_use: "#5ba3e0", temporaries: "#eda73b", unused: "#b978af" },
};

export const PALETTES: Record<Theme, Palette> = {
  light: {
    ...SHARED,
    background: "#ffffff",
    ink: "#1c2430",
    rest: "#a9b1bc",
    reserved: "#edf0f4",
    call: "#5d6878",
    range: "#c9d2de",
    failure: "#c4231b",
    faded: "#e2e6eb",
  },
  dark: {
    ...SHARED,
    background: "#14171c",
    ink: "#e3e7ed",
    rest: "#717b89",
    reserved: "#242a33",
    call: "#b9c3cd",
    range: "#98a5b6",
    failure: "#ff6152",
    faded: "#363d48",
  },
};

/** `share` of one colour over another. */
export function mix(colour: string, under: string, share: number): string {
  const channel = (hex: string, at: number) => Number.parseInt(hex.slice(at, at + 2), 16);
  const mixed = [1, 3, 5].map(
    (at) => channel(colour, at) * share + channel(under, at) * (1 - share),
  );
  return `#${mixed.map((value) => Math.round(value).toString(16).padStart(2, "0")).join("")}`;
}

const DARK_SYSTEM = "(prefers-color-scheme: dark)";

/** The theme that the page declares, as notebooks do, or else the system's. */
export function pageTheme(): Theme {
  const { body, documentElement } = document;
  if (body.dataset.jpThemeLight) return body.dataset.jpThemeLight === "true" ? "light" : "dark";
  const declared =
    body.dataset.vscodeThemeKind ?? body.dataset.theme ?? documentElement.getAttribute("theme");
  if (declared) return declared.includes("light") ? "light" : "dark";
  return matchMedia(DARK_SYSTEM).matches ? "dark" : "light";
}

/** Returns what stops watching. */
export function watchPageTheme(listener: () => void): () => void {
  const observer = new MutationObserver(listener);
  const attributeFilter = ["data-jp-theme-light", "data-vscode-theme-kind", "data-theme", "theme"];
  for (const element of [document.body, document.documentElement]) {
    observer.observe(element, { attributeFilter });
  }
  const system = matchMedia(DARK_SYSTEM);
  system.addEventListener("change", listener);
  return () => {
    observer.disconnect();
    system.removeEventListener("change", listener);
  };
}
