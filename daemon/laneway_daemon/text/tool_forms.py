"""Models write a tool call in one of these forms."""

from msgspec import Struct


class ToolForm(Struct, frozen=True):
    """This describes a model's syntax for a tool call, for the grammar and for `CallParser`.

    A tool call is `before`, then {"name": "NAME", "KEY": ARGUMENTS} with `key` as KEY, then
    `after`.
    """

    before: str  # with none, a call is the whole reply, and there is one at most
    key: str
    after: str

    def head(self, name: str) -> str:
        """Return the text of a call to the tool `name`, up to its arguments."""
        return f'{self.before}{{"name": "{name}", "{self.key}": '

    @property
    def tail(self) -> str:
        """Return the text that closes a tool call after its arguments."""
        return "}" + self.after

    @property
    def trigger(self) -> str:
        """Return the text that signals a tool call: its opening tag, or "{" if it has none."""
        return self.before.rstrip() or "{"


HERMES = ToolForm("<tool_call>\n", "arguments", "\n</tool_call>")  # also Qwen's
LLAMA_3 = ToolForm("", "parameters", "")
FORMS = (HERMES, LLAMA_3)
