"""A preset holds the settings that a model's source keeps beside its weights."""

from msgspec import Struct

from laneway_abi.model_spec import SamplingDefaults
from laneway_abi.protocol.options import Count, Penalty, StopString
from laneway_abi.protocol.requests import Message


class Preset(Struct, frozen=True, omit_defaults=True):
    """This record says how a model is meant to be prompted and sampled, where its file does not.

    The packer sends it to the daemon. It beats what the model's file says, and the operator's
    settings and a request's options beat it. An empty preset changes nothing.
    """

    system: str = ""  # opens each chat that has no opening system message of its own
    messages: tuple[Message, ...] = ()  # go before a chat's own, after the opening system message
    chat_template: str | None = None  # Jinja, in place of all the templates in the model's file
    sampling: SamplingDefaults = SamplingDefaults()
    # These five are defaults for the options of the same names.
    stop: tuple[StopString, ...] = ()
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    seed: Count | None = None
    max_tokens: Count | None = None
    context: int | None = None  # the default of `--context`, at most the model's own
    warnings: tuple[str, ...] = ()  # for the log: each names a setting that is not applied as given
