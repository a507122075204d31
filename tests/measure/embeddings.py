"""Embedding beside onnxruntime, in interleaved rounds: python -m tests.measure.embeddings

Install onnxruntime first. Both have two threads and tokenize the same passages. Laneway is reached
over HTTP, and onnxruntime runs in this process.
"""

import base64
import json
import statistics
import tempfile
import time
from functools import partial
from http.client import HTTPConnection

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer

from laneway_bench.trial import USUAL_TOKEN_IDS, Trial
from tests.support.daemons import ANY_PORT, Daemons
from tests.support.embedders import REAL_EMBEDDER, cosines
from tests.support.hub import locate

ROUNDS, PASSAGES, QUERIES = 3, 1000, 200


def onnx_embedder(file):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    session = onnxruntime.InferenceSession(
        hf_hub_download("Xenova/all-MiniLM-L6-v2", file), options
    )
    tokenizer = Tokenizer.from_str((locate(REAL_EMBEDDER) / "tokenizer.json").read_text())
    tokenizer.truncation, tokenizer.padding = None, Padding()
    tokenizer = tokenizer.compile()

    def embed(texts, batch):
        """Texts of like length go together, as in sentence-transformers, so few tokens are pads."""
        order, vectors = np.argsort([len(text) for text in texts]), np.empty((len(texts), 384))
        for start in range(0, len(texts), batch):
            chosen = order[start : start + batch]
            encoded = tokenizer.encode_batch([texts[index] for index in chosen])
            ids, mask = (
                np.array([getattr(e, n) for e in encoded]) for n in ("ids", "attention_mask")
            )
            inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
            vectors[chosen] = np.einsum(
                "btd,bt->bd", session.run(None, inputs)[0], np.float32(mask)
            )
        return vectors

    return embed


def http_embedder(connection):
    def embed(texts):
        body = json.dumps({"input": texts, "encoding_format": "base64"})
        connection.request("POST", "/v1/embeddings", body.encode())
        data = json.load(connection.getresponse())["data"]
        return np.array([np.frombuffer(base64.b64decode(d["embedding"]), "<f4") for d in data])

    return embed


def seconds(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def main(daemon):
    connection = HTTPConnection(daemon.url.removeprefix("http://"))
    exact, rounded = onnx_embedder("onnx/model.onnx"), onnx_embedder("onnx/model_quantized.onnx")
    embedders = {"Laneway": http_embedder(connection)}
    for name, embed in (("float32", exact), ("int8", rounded)):
        embedders |= {f"{name}, batches of {n}": partial(embed, batch=n) for n in (1, 8)}

    def hop():
        connection.request("GET", "/api/version")
        connection.getresponse().read()

    rates, query_ms, hop_ms = {n: [] for n in embedders}, {n: [] for n in embedders}, []
    for number in range(ROUNDS):
        trial = Trial(None, str(number), USUAL_TOKEN_IDS)
        passages, queries = trial.random_passages(PASSAGES), trial.random_passages(QUERIES, 8)
        for name, embed in list(embedders.items())[:: (-1) ** number]:
            time.sleep(1)  # the last one's threads may still be spinning
            rates[name].append(PASSAGES / seconds(embed, passages))
            query_ms[name] += [1000 * seconds(embed, [query]) for query in queries]
        hop_ms += [1000 * seconds(hop) for _ in queries]
    reference = exact(passages[:200], 1)
    print("| | Passages a second | One query, ms | Lowest cosine with float32 |\n|---|---|---|---|")
    for name, embed in embedders.items():
        rate, query = statistics.median(rates[name]), statistics.median(query_ms[name])
        lowest = cosines(embed(passages[:200]), reference).min()
        print(f"| {name} | {rate:.0f} | {query:.2f} | {lowest:.4f} |")
    print(f"An HTTP request that does no work takes {statistics.median(hop_ms):.2f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache, Daemons(REAL_EMBEDDER, cache) as daemons:
        main(daemons.start(threads=2, http=ANY_PORT))
