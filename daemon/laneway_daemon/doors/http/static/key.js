// The page asks for the API key once the daemon has refused a request for want of one.

import { byId } from "./dom.js";

/** The key form sets or forgets the API key, and calls `onChange` after either. */
export class KeyForm {
  #api;
  #form = byId("key-form");
  #input = byId("key");
  #error = byId("key-error");
  #forget = byId("forget-key");

  constructor(api, onChange) {
    this.#api = api;
    this.#form.addEventListener("submit", (event) => {
      event.preventDefault();
      api.key = this.#input.value.trim();
      onChange();
    });
    this.#forget.addEventListener("click", () => {
      api.key = null;
      onChange();
    });
  }

  /** Show the form. If a key was in use, forget it and say that the daemon refused it. */
  ask() {
    this.#error.textContent = this.#api.key ? "The daemon does not know that key." : "";
    this.#api.key = null;
    this.#forget.hidden = true;
    this.#form.hidden = false;
    this.#input.focus();
    this.#input.select();
  }

  /** Hide the form once the daemon has accepted a request, and offer to forget any key in use. */
  dismiss() {
    if (!this.#form.hidden) byId("draft").focus();
    this.#form.hidden = true;
    this.#form.reset();
    this.#forget.hidden = !this.#api.key;
  }
}
