// The lanes pane draws once for each update and never animates, since the model needs the cores.

import { drawChart } from "./chart.js";
import { byId } from "./dom.js";
import { History } from "./history.js";
import { drawTable } from "./table.js";

/** The lanes pane shows the timeline as a chart and a table, and can be paused. */
export class Lanes {
  #history = new History();
  #frozen = null; // a copy of the history, while paused
  #drawScheduled = false;

  constructor() {
    const pause = byId("pause");
    pause.addEventListener("click", () => {
      this.#frozen = this.#frozen ? null : this.#history.copy();
      pause.textContent = this.#frozen ? "Resume" : "Pause";
      this.#drawSoon();
    });
    byId("span").addEventListener("change", () => this.#drawSoon());
    new ResizeObserver(() => this.#drawSoon()).observe(byId("chart"));
  }

  /**
   * Draw a feed's updates until it ends, and call `onUpdate` after each.
   *
   * Each feed starts a new history, since it may come from a new daemon with a new clock.
   */
  async watch(updates, onUpdate) {
    const history = new History();
    for await (const update of updates) {
      history.add(update);
      this.#history = history;
      if (!this.#frozen) this.#drawSoon();
      onUpdate();
    }
  }

  /** Redraw at the next frame, once however often this is called before it. */
  #drawSoon() {
    if (this.#drawScheduled) return;
    this.#drawScheduled = true;
    requestAnimationFrame(() => {
      this.#drawScheduled = false;
      const history = this.#frozen ?? this.#history;
      byId("load").textContent = describeLoad(history);
      drawChart(byId("chart"), history, Number(byId("span").value));
      drawTable(byId("requests"), history);
    });
  }
}

/** Return a line with the number of busy lanes and of waiting requests. */
function describeLoad({ workers, requests, waiting }) {
  const lanes = workers.reduce((sum, worker) => sum + worker.lanes, 0);
  const busy = [...requests.values()]
    .map((request) => request.stays.at(-1))
    .filter((stay) => stay.place === "lane" && stay.ended_ms === undefined).length;
  return workers.length ? `${busy} of ${lanes} busy, ${waiting} waiting` : "";
}
