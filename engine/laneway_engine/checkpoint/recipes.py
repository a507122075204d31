"""Each value of `--weights` is a recipe, which gives every matrix of a model its packed type."""

from laneway_abi.model_spec import WeightType
from laneway_engine.models.graph import Matrix

_TYPES = {"bf16": "BF16", "q8": "Q8_0", "q6": "Q6_K", "q5": "Q5_K", "q4": "Q4_K"}


def choose_type(weights: WeightType, module: str, matrix: Matrix) -> str:
    """Return the packed type of a checkpoint module, which is all or part of `matrix`."""
    if weights in ("q4", "q5") and (matrix.sensitive or module.endswith("v_proj")):
        return "Q6_K"
    return _TYPES[weights]
