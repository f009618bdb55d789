/** Plotly draws the reductions. Names never reach it, as it would read them as markup. */

import Plotly from "plotly.js/lib/core";
import heatmap from "plotly.js/lib/heatmap";
import { useLayoutEffect, useRef } from "preact/hooks";

Plotly.register([heatmap]);

export type PlotData = Plotly.Data[];

interface Props {
  data: PlotData;
  /** One unit of x is one pixel. */
  width: number;
  height: number;
  yRange: [number, number];
}

const CONFIG = { staticPlot: true };
/** Tells plotly that the data is new, so that it compares none of it. */
let revision = 0;

export function Plot({ data, width, height, yRange }: Props) {
  const ref = useRef<HTMLDivElement>(null);
  useLayoutEffect(() => {
    if (!ref.current) return;
    const axis = { visible: false, fixedrange: true, type: "linear" } as const;
    const layout: Partial<Plotly.Layout> = {
      width,
      height,
      margin: { l: 0, r: 0, t: 0, b: 0, autoexpand: false },
      xaxis: { ...axis, range: [0, width] },
      yaxis: { ...axis, range: yRange },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      showlegend: false,
    };
    // A redraw runs other code than a first one. Left to a zoom, compiling that would be felt.
    for (let draws = ref.current.firstChild ? 1 : 2; draws; draws--) {
      Plotly.react(ref.current, data, { ...layout, datarevision: ++revision }, CONFIG);
    }
  }, [data, width, height, ...yRange]);
  useLayoutEffect(() => {
    const element = ref.current;
    return () => {
      if (element) Plotly.purge(element);
    };
  }, []);
  return <div ref={ref} class="plot" />;
}
