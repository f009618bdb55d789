/** The style sheets as one text, for the shadow root. Later ones override earlier ones. */

import base from "./base.css";
import cards from "./cards.css";
import header from "./header.css";
import kernels from "./kernels.css";
import source from "./source.css";
import tabs from "./tabs.css";
import timeline from "./timeline.css";
import toolbar from "./toolbar.css";

export const STYLES = [base, header, toolbar, timeline, cards, tabs, kernels, source].join("");
