"""gpt-oss is sparse, with attention sinks, a window in every other layer and biases everywhere."""

from laneway_engine.kernels.binding import Activation
from laneway_engine.models import llama
from laneway_engine.models.builder import GraphBuilder
from laneway_engine.models.decoder import Experts, Size
from laneway_engine.models.graph import Graph
from laneway_engine.models.operations import Rows
from laneway_engine.models.rope import Positive, RopeScaling

_YARN = RopeScaling("yarn", factor=32.0, original_max_position_embeddings=4096, truncate=False)


class Config(llama.Config, kw_only=True):
    """This holds a gpt-oss config.json: Llama's fields, the window and the experts."""

    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 64
    max_position_embeddings: Size = 131072
    rms_norm_eps: float = 1e-5
    attention_bias: bool = True
    rope_theta: Positive = 150000.0
    rope_parameters: RopeScaling | None = _YARN
    sliding_window: Size | None = 128
    num_local_experts: Experts = 128
    num_experts_per_tok: Experts = 4
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0

    def window(self, layer: int) -> int | None:
        """Return the size of a layer's sliding window, or None if it sees every position."""
        slides = self.has_sliding_window(layer, unless_listed=layer % 2 == 0)
        return self.sliding_window if slides else None

    def add_mlp(self, g: GraphBuilder, h: Rows, layer: int, x: Rows) -> None:
        """Lay out a layer's experts, which read `h` and add their output into `x`."""
        mlp, limit = f"model.layers.{layer}.mlp", self.swiglu_limit

        def expert(rows: Rows) -> Rows:
            """Lay out an MLP whose gate and up are clamped."""
            modules = {f"{mlp}.experts.{n}_proj": self.intermediate_size for n in ("gate", "up")}
            gate, up = g.project(rows, modules, bias=True)
            rows = g.activate(
                Activation.CLAMPED_SILU, gate, up, sharpness=self.swiglu_alpha, limit=limit
            )
            return g.matmul(rows, {f"{mlp}.experts.down_proj": x.width}, bias=True)

        scores = g.scores(h, f"{mlp}.router", self.num_local_experts, bias=True)
        g.mix_experts(h, scores, self.num_experts_per_tok, expert, add_to=x)


def forward(c: Config, context: int | None) -> Graph:
    """Build the graph of gpt-oss's forward pass."""
    return llama.forward(c, context, has_sinks=True)
