// The chat pane sends the draft, streams the reply and can stop it.

import { byId, html } from "./dom.js";
import { Reply } from "./reply.js";

const AT_END_PX = 48;

/** The chat holds the page's messages, and runs one reply at a time. */
export class Chat {
  #api;
  #settings;
  #messages = [];
  #running = null; // the AbortController of the reply under way
  #transcript = byId("transcript");
  #draft = byId("draft");
  #button = byId("send");
  #error = byId("chat-error");

  constructor(api, settings) {
    this.#api = api;
    this.#settings = settings;
    byId("composer").addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.#running) this.#running.abort();
      else this.#send();
    });
    this.#draft.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      if (!this.#running) this.#send();
    });
    document.addEventListener("keydown", (event) => {
      if (event.key === "Escape" && !event.isComposing) this.#running?.abort();
    });
    byId("new-chat").addEventListener("click", () => this.#clear());
  }

  /** Start a new chat: stop any reply, and forget the messages. */
  #clear() {
    this.#running?.abort();
    this.#messages = [];
    this.#transcript.replaceChildren();
    this.#error.textContent = "";
    this.#draft.focus();
  }

  /** Send the draft and show its reply. If no reply begins, give the draft back to be edited. */
  async #send() {
    const content = this.#draft.value;
    if (!content.trim() || !this.#settings.validate()) return;
    const question = html("p", { class: "question", dir: "auto" }, content);
    const reply = new Reply();
    this.#draft.value = this.#error.textContent = "";
    this.#transcript.append(question, reply.element);
    this.#transcript.scrollTop = this.#transcript.scrollHeight;

    await this.#streamReply({ role: "user", content }, reply);

    if (!question.isConnected) return; // a new chat began meanwhile
    if (reply.begun) {
      this.#messages.push({ role: "user", content }, { role: "assistant", content: reply.text });
    } else {
      question.remove();
      reply.element.remove();
      this.#draft.value = [content, this.#draft.value].filter(Boolean).join("\n");
    }
  }

  /** Send the chat with one more message, and feed `reply` until it ends, fails or is stopped. */
  async #streamReply(message, reply) {
    const settings = this.#settings.read();
    const system = settings.system ? [{ role: "system", content: settings.system }] : [];
    const messages = [...system, ...this.#messages, message];
    const { signal } = (this.#running = new AbortController());
    this.#button.textContent = "Stop";
    try {
      for await (const chunk of this.#api.chat(messages, settings, signal)) {
        this.#keepScrolledToEnd(() => reply.add(chunk));
      }
      this.#keepScrolledToEnd(() => reply.finish());
    } catch (error) {
      this.#keepScrolledToEnd(() => {
        reply.finish(signal.aborted ? "stopped" : "cut short");
        if (!signal.aborted) this.#error.textContent = `Failed: ${error.message}`;
      });
    }
    this.#running = null;
    this.#button.textContent = "Send";
  }

  /** Run `change`, and then scroll to the transcript's end unless the reader has scrolled back. */
  #keepScrolledToEnd(change) {
    const { scrollHeight, scrollTop, clientHeight } = this.#transcript;
    change();
    if (scrollHeight - scrollTop - clientHeight < AT_END_PX) {
      this.#transcript.scrollTop = this.#transcript.scrollHeight;
    }
  }
}
