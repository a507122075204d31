"""The kernels that only encoders use. These need no tokenizer, so they also run under emulation."""

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from safetensors.numpy import load_file, save_file

from laneway_engine.contract import Span
from tests.support import embedders, tiny

EMPTY_TEXT = Span(0, [2, 3], 1)  # only the two markers


def test_layer_norm_and_exact_gelu_give_the_vector_of_sentence_transformers(cache_dir, family):
    engine = tiny.load_engine(embedders.FOLDER / "bert-max", cache_dir, family, "bf16", kv="f32")
    wanted = embedders.reference("bert-max")["vectors"][0]
    np.testing.assert_allclose(engine.step([EMPTY_TEXT])[0], wanted, atol=5e-5)


def test_rounding_the_markers_twice_keeps_a_short_input_accurate_in_any_batch(tmp_path, family):
    """With weights that are exact in 8 bits, only the rounding of the inputs is left."""
    folder = embedders.copy("bert-cls", tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    for name, values in tensors.items():
        if values.ndim == 2:
            tensors[name] = np.sign(np.float32(values)) * np.float32(50 / 256)
    save_file(tensors, folder / "model.safetensors")
    exact, rounded = (tiny.load_engine(folder, tmp_path, family, w) for w in ("bf16", "q8"))
    alone = rounded.step([EMPTY_TEXT]).copy()
    assert np.abs(alone - exact.step([EMPTY_TEXT])).max() < 0.004
    batch = [Span(1, range(5, 50), 1), EMPTY_TEXT._replace(sequence=2), Span(3, [7], 1)]
    np.testing.assert_array_equal(rounded.step(batch)[1:2], alone)
