// A reply is shown as it streams: its reasoning, its answer and its figures.

import { html } from "./dom.js";
import { formatDuration, formatWhole } from "./format.js";

const FENCE = /\n*^ *```[^`\n]*\n+|\n+ *```$/m;

/** A reply builds the element that shows one answer of the model's, and keeps its text. */
export class Reply {
  text = "";
  #thought = new Text();
  #reasoning = html(
    "details",
    { class: "reasoning", hidden: "", open: "" },
    html("summary", {}, "Reasoning"),
    html("p", { dir: "auto" }, this.#thought),
  );
  #answer = html("div", { class: "answer" });
  #sentMs = performance.now();
  #firstMs = null;
  #finishReason = null;
  #usage = null;
  element = html("article", { class: "reply", "aria-busy": true }, this.#reasoning, this.#answer);

  constructor() {
    this.#showAnswer();
  }

  /** Return whether any chunk of the reply has come. */
  get begun() {
    return this.#firstMs !== null;
  }

  /** Show one more chunk of an OpenAI chat stream. */
  add({ choices: [choice], usage }) {
    this.#firstMs ??= performance.now();
    this.#usage = usage;
    this.#finishReason ??= choice?.finish_reason;
    const { content, reasoning_content: reasoning } = choice?.delta ?? {};
    if (reasoning) {
      this.#thought.appendData(reasoning);
      this.#reasoning.hidden = false;
    }
    if (content) {
      if (!this.text) this.#reasoning.open = false;
      this.text += content;
      this.#showAnswer();
    }
  }

  /** End the reply with a footer: why it was interrupted if it was, or else its figures. */
  finish(interruption) {
    const notes = interruption ? [interruption] : this.#describeUsage();
    this.element.append(html("footer", {}, notes.join(" · ")));
    this.element.setAttribute("aria-busy", false);
  }

  /**
   * Bring the answer's elements up to date with its text, and set fenced code apart.
   *
   * Text is appended where possible, so that a selection survives.
   */
  #showAnswer() {
    const parts = this.text.split(FENCE);
    for (const [index, part] of parts.entries()) {
      const block =
        this.#answer.children[index] ??
        this.#answer.appendChild(html(index % 2 ? "pre" : "p", { dir: "auto" }, new Text()));
      const node = block.firstChild;
      if (!part.startsWith(node.data)) node.data = part;
      else if (part.length > node.length) node.appendData(part.slice(node.length));
    }
    while (this.#answer.children[parts.length]) this.#answer.lastChild.remove();
  }

  /** Return the footer's notes: the reply's length, its speed and its cached tokens. */
  #describeUsage() {
    const { completion_tokens: tokens, prompt_tokens: prompt } = this.#usage;
    const details = this.#usage.prompt_tokens_details;
    const decodeS = (performance.now() - this.#firstMs) / 1000;
    return [
      `${formatWhole(tokens)} ${tokens === 1 ? "token" : "tokens"}`,
      this.#finishReason === "length" && "length limit reached",
      `first after ${formatDuration(this.#firstMs - this.#sentMs)}`,
      tokens > 1 && decodeS > 0 && `${formatWhole((tokens - 1) / decodeS)} tokens/s`,
      `${formatWhole(details.cached_tokens)} of ${formatWhole(prompt)} cached`,
    ].filter(Boolean);
  }
}
