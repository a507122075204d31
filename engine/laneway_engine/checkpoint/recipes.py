"""Each value of `--weights` is a recipe, which gives every matrix of a model its packed type."""

from laneway_abi.protocol.records import WeightType
from laneway_engine.models.operations import Matrix

_TYPES = {"bf16": "BF16", "q8": "Q8_0", "q6": "Q6_K", "q5": "Q5_K", "q4": "Q4_K"}
_DECAY_GATES = (".in_proj_a", ".in_proj_b")  # tiny, and their errors last in a recurrent state
_K_COLUMNS = 256  # a GGUF's K types need rows that are a multiple of this


def choose_type(weights: WeightType, module: str, matrix: Matrix, head: Matrix) -> str:
    """Return the packed type of a checkpoint module, which is all or part of `matrix`.

    `q4` must be as accurate as GGUF's Q4_K_M, in no more bytes. So, as there, the model's `head`
    and the attention's values get six bits. The rest gets five bits if its width, or the model's,
    is no multiple of 256.
    """
    if matrix.exact:
        return "F32"
    if weights != "bf16" and module.endswith(_DECAY_GATES):
        return "Q8_0"
    if weights in ("q4", "q5") and (matrix == head or module.endswith(".v_proj")):
        return "Q6_K"
    if weights == "q4" and (head.columns % _K_COLUMNS or matrix.columns % _K_COLUMNS):
        return "Q5_K"
    return _TYPES[weights]
