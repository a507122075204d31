// The chart shows the timeline: a row for each lane, and below them the requests that wait.

import { svg } from "./dom.js";

const GUTTER_PX = 56;
const BAR_PX = 14;
const ROW_PX = 34; // a bar, and a line above it for the requests' names
const WAIT_BAR_PX = 4;
const WAIT_ROW_PX = 22;
const HEADING_PX = 22;
const AXIS_PX = 24;
const LETTER_PX = 6.5;
const IDLE_LANES_SHOWN = 8;
const WAIT_ROWS = { least: 1, most: 6 };
const TICKS_S = [0.25, 0.5, 1, 2, 5, 10, 15, 30, 60];
const TICK_PX = 64;
const LAYERS = ["track", "grid", "held", "queued", "decode", "prefill", "start", "preempted"];

/** Redraw the last `spanMs` of the history in an SVG element. */
export function drawChart(element, history, spanMs) {
  const sheet = new Sheet(element.clientWidth, history.nowMs, spanMs);
  const visits = [...history.requests.values()]
    .flatMap((request) => request.stays.map((stay) => ({ request, stay })))
    .filter(({ stay }) => history.endMs(stay) >= history.nowMs - spanMs);
  for (const worker of history.workers) {
    if (history.workers.length > 1) sheet.addHeading(`Worker ${worker.worker}: ${worker.model}`);
    drawLanes(sheet, worker, visits.filter(({ stay }) => stay.worker === worker.worker));
  }
  drawWaits(sheet, visits.filter(({ stay }) => stay.row !== undefined));
  sheet.drawAxis();
  element.setAttribute("height", sheet.y);
  element.replaceChildren(...sheet.elements());
}

/** Draw a row for each of a worker's lanes. A visit is a request with one of its stays. */
function drawLanes(sheet, worker, visits) {
  const rows = Math.max(
    Math.min(worker.lanes, IDLE_LANES_SHOWN),
    ...visits.map(({ stay }) => stay.lane + 1),
  );
  for (let lane = 0; lane < rows; lane++) {
    sheet.startRow(`Lane ${lane}`, ROW_PX, BAR_PX);
    for (const { request, stay } of visits.filter(({ stay }) => stay.lane === lane)) {
      sheet.drawBar("held", stay);
      for (const steps of stay.steps) sheet.drawBar(steps.kind, steps);
      if (sheet.drawLabel(stay, `#${request.id}`, request.priority)) {
        sheet.drawMarker("start", stay.began_ms, 1);
      }
      if (request.stays[request.stays.indexOf(stay) + 1]?.place === "preempted") {
        sheet.drawMarker("preempted", stay.ended_ms, 3);
      }
    }
  }
}

/** Draw the rows of requests that were queued or preempted, as many as there is room for. */
function drawWaits(sheet, visits) {
  const used = Math.max(WAIT_ROWS.least, ...visits.map(({ stay }) => stay.row + 1));
  sheet.y += WAIT_ROW_PX / 2;
  for (let row = 0; row < Math.min(used, WAIT_ROWS.most); row++) {
    sheet.startRow(row ? "" : "Waiting", WAIT_ROW_PX, WAIT_BAR_PX);
    for (const { request, stay } of visits.filter(({ stay }) => stay.row === row)) {
      sheet.drawBar(stay.place, stay);
      sheet.drawLabel(stay, `#${request.id}`, stay.place);
    }
  }
}

/**
 * A sheet collects the chart's marks, row by row from the top down.
 *
 * All marks of a colour are one path, so that thousands stay cheap.
 */
class Sheet {
  y = 0; // the foot of the present row
  #barPx = 0;
  #paths = new Map(LAYERS.map((layer) => [layer, ""]));
  #texts = [];

  constructor(width, nowMs, spanMs) {
    Object.assign(this, { width, nowMs, spanMs });
  }

  /** Add a line of text above the rows that follow. */
  addHeading(text) {
    this.y += HEADING_PX;
    this.#addText("", 0, this.y - 4, text);
  }

  /** Move down to a new row, and draw its label and its empty track. */
  startRow(label, rowPx, barPx) {
    this.y += rowPx;
    this.#barPx = barPx;
    this.#addBox("track", GUTTER_PX, this.width, barPx);
    this.#addText("", 0, this.y - barPx / 2, label);
  }

  /** Draw a span of time in the present row, at least a pixel wide so that no step goes unseen. */
  drawBar(layer, span) {
    const [left, right] = this.#edgesOf(span);
    if (right > GUTTER_PX) this.#addBox(layer, Math.min(left, right - 1), right, this.#barPx);
  }

  /** Write as many of the words above a span as fit, and return whether any did. */
  drawLabel(span, ...words) {
    const [left, right] = this.#edgesOf(span);
    while (words.length && words.join(" ").length * LETTER_PX + 6 > right - left) words.pop();
    if (words.length) this.#addText("name", left + 4, this.y - this.#barPx - 8, words.join(" "));
    return words.length > 0;
  }

  /** Draw an upright mark at the moment when a request got its lane or lost it. */
  drawMarker(layer, atMs, widthPx) {
    const x = this.#xOf(atMs);
    if (x >= GUTTER_PX) this.#addBox(layer, x + 1 - widthPx, x + 1, ROW_PX - 6);
  }

  /** Draw the time axis below the last row, with a grid line for each of its labels. */
  drawAxis() {
    const pxPerS = ((this.width - GUTTER_PX) * 1000) / this.spanMs;
    const everyS = TICKS_S.find((s) => s * pxPerS >= TICK_PX) ?? TICKS_S.at(-1);
    this.y += AXIS_PX / 3;
    for (let agoS = 0; agoS * 1000 <= this.spanMs; agoS += everyS) {
      const x = this.width - agoS * pxPerS;
      this.#addBox("grid", x - 1, x, this.y);
      this.#addText(agoS ? "tick" : "tick last", x, this.y + 9, agoS ? `−${agoS} s` : "0");
    }
    this.y += AXIS_PX;
  }

  /** Return the SVG elements of all that was drawn, from back to front. */
  elements() {
    const paths = [...this.#paths].filter(([, d]) => d);
    return [...paths.map(([layer, d]) => svg("path", { class: layer, d })), ...this.#texts];
  }

  /** Return the horizontal position of a moment. The present is at the right edge. */
  #xOf(ms) {
    return this.width - ((this.nowMs - ms) / this.spanMs) * (this.width - GUTTER_PX);
  }

  /** Return a span's left and right positions. A span with no end reaches the present. */
  #edgesOf({ began_ms: beganMs, ended_ms: endedMs = this.nowMs }) {
    return [Math.max(this.#xOf(beganMs), GUTTER_PX), this.#xOf(endedMs)];
  }

  /** Add a rectangle that stands on the foot of the present row to a layer's path. */
  #addBox(layer, left, right, height) {
    const box = `M${left.toFixed(1)} ${this.y}v${-height}H${right.toFixed(1)}v${height}z`;
    this.#paths.set(layer, this.#paths.get(layer) + box);
  }

  #addText(kind, x, y, text) {
    this.#texts.push(svg("text", { class: kind, x, y }, text));
  }
}
