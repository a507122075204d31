"""SmolLM3 is Llama with some layers that have no rope. Those may have a sliding window."""

from laneway_engine.contract import LoadError
from laneway_engine.models import llama
from laneway_engine.models.decoder import Size
from laneway_engine.models.rope import Positive


class Config(llama.Config, kw_only=True):
    """This holds a SmolLM3 config.json: Llama's fields, and which layers have rope or a window."""

    num_key_value_heads: Size | None = 4
    max_position_embeddings: Size = 32768
    tie_word_embeddings: bool = True
    rope_theta: Positive = 2e6
    use_sliding_window: bool = False
    sliding_window: Size | None = None
    no_rope_layers: list[int] | None = None  # despite its name, 1 is a layer with rope
    no_rope_layer_interval: Size = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.no_rope_layers is not None and len(self.no_rope_layers) < self.num_hidden_layers:
            raise LoadError(
                f"config.json lists {len(self.no_rope_layers)} no_rope_layers "
                f"for {self.num_hidden_layers} layers"
            )

    def has_rope(self, layer: int) -> bool:
        """Return whether a layer applies rotary position embedding to its queries and keys."""
        listed = self.no_rope_layers
        return bool(listed[layer] if listed else (layer + 1) % self.no_rope_layer_interval)

    def window(self, layer: int) -> int | None:
        """Return the size of a layer's sliding window, or None if it sees every position."""
        by_rule = self.use_sliding_window and not self.has_rope(layer)
        return (
            self.sliding_window if self.has_sliding_window(layer, unless_listed=by_rule) else None
        )
