"""Embedding beside ONNX Runtime and OpenVINO: python -m benchmarks.embeddings [ROUNDS]

Every contender goes from strings to unit vectors. A peer gets its texts sorted by length, and each
of its models is tried with every batch size and way to use the threads. The two fastest compete.
"""

import itertools
import os
import queue
import random
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.common import MINILM, alternate
from samebits import LLM
from samebits.util.machine import usable_cores

# Otherwise the peers report their use to their makers.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1")

AS_ONNX = "Xenova/all-MiniLM-L6-v2"
BATCH_SIZES, THREADS = (1, 4, 32), usable_cores()
tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
tokenizer.no_padding()
tokenizer.no_truncation()


def passages(count, seed=0):
    """Of Python's manual, with 8 to 200 tokens."""
    rng, words = random.Random(seed), [w for w in " ".join(topics.values()).split() if len(w) < 16]
    texts = []
    for _ in range(count):
        start = rng.randrange(len(words) - 200)
        text = " ".join(words[start : start + 200])
        texts.append(text[: tokenizer.encode(text).offsets[rng.randint(8, 200) - 2][1]])
    return texts


def batches(texts, size):
    ids = [each.ids for each in tokenizer.encode_batch_fast(texts)]
    order = sorted(range(len(ids)), key=lambda row: -len(ids[row]))
    for rows in (order[start : start + size] for start in range(0, len(order), size)):
        padded = np.zeros((len(rows), len(ids[rows[0]])), np.int64)
        for line, row in zip(padded, rows, strict=True):
            line[: len(ids[row])] = ids[row]
        mask = (padded != 0).astype(np.int64)
        yield rows, {"input_ids": padded, "attention_mask": mask, "token_type_ids": 0 * mask}


def embed_with(runners, size, texts):
    """The runners work side by side."""
    vectors, idle = np.empty((len(texts), 384), np.float32), queue.SimpleQueue()
    for runner in runners:
        idle.put(runner)

    def run(batch):
        (rows, inputs), runner = batch, idle.get()
        sums = (inputs["attention_mask"].astype(np.float32)[:, None] @ runner(inputs))[:, 0]
        vectors[rows] = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        idle.put(runner)

    with ThreadPoolExecutor(len(runners)) as pool:
        list(pool.map(run, batches(texts, size)))
    return vectors


def onnx_runtime(folder, plain):
    """By precision, each model's name and a function from a number of streams to their runners."""
    import onnx
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    def runners(path, streams):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = THREADS // streams
        session = onnxruntime.InferenceSession(path, options)
        return [lambda inputs: session.run(None, inputs)[0]] * streams

    fused = folder / "fused.onnx"
    optimize_model(plain, "bert", num_heads=12, hidden_size=384).save_model_to_file(str(fused))
    for name, path in {"as exported": plain, "fused": fused}.items():
        yield "float32", name, partial(runners, path)
        small, types = folder / f"{name}.int8.onnx", {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantize_dynamic(path, small, extra_options=types)
        yield "int8", f"{name}, dynamic", partial(runners, small)
    small = folder / "reduced.onnx"  # as its makers advise where there is no VNNI
    quantize_dynamic(plain, small, per_channel=True, reduce_range=True)
    yield "int8 of reduced range", "as exported, dynamic", partial(runners, small)


def openvino(_, plain):
    import nncf
    import openvino

    def runners(model, settings, streams):
        fixed = {"NUM_STREAMS": streams, "INFERENCE_NUM_THREADS": THREADS}
        compiled = openvino.Core().compile_model(model, "CPU", fixed | settings)
        requests = [compiled.create_infer_request() for _ in range(streams)]
        return [lambda x, own=own: own.infer(x, share_outputs=True)[0] for own in requests]

    model = openvino.Core().read_model(plain)
    yield "float32", "as exported", partial(runners, model, {"INFERENCE_PRECISION_HINT": "f32"})
    samples = nncf.Dataset([inputs for _, inputs in batches(passages(100, seed=1), 1)])
    small = nncf.quantize(
        model.clone(), samples, model_type=nncf.ModelType.TRANSFORMER, subset_size=100
    )
    yield "int8", "calibrated", partial(runners, small, {})
    yield "int8", "dynamic", partial(runners, nncf.compress_weights(model.clone()), {})


def fastest_peers(folder, texts):
    plain, peers = hf_hub_download(AS_ONNX, "onnx/model.onnx"), {}
    for engine, models in {"ONNX Runtime": onnx_runtime, "OpenVINO": openvino}.items():
        trials = defaultdict(list)
        for (precision, name, make), streams in itertools.product(
            models(folder, plain), {1, THREADS}
        ):
            runners = make(streams)
            embed_with(runners, 4, texts[:16])
            for size in BATCH_SIZES:
                run, start = partial(embed_with, runners, size), time.perf_counter()
                run(texts)
                label = f"{engine} {precision} ({name}, {streams} streams, batches of {size})"
                trials[precision].append((time.perf_counter() - start, label, run))
        peers |= {label: run for own in trials.values() for _, label, run in sorted(own)[:2]}
    return peers


def ours(**settings):
    llm = LLM(MINILM, device="cpu", **settings)
    return lambda texts: np.array([r.outputs.embedding for r in llm.embed(texts, use_tqdm=False)])


def main(rounds="5"):
    texts = passages(512)
    tokens = sum(len(each.ids) for each in tokenizer.encode_batch(texts))
    with tempfile.TemporaryDirectory() as folder:
        contenders = {
            "samebits float32": ours(dtype="float32"),
            "samebits int8": ours(quantization="int8"),
            **fastest_peers(Path(folder), texts[:128]),
        }
    vectors = {name: run(texts) for name, run in contenders.items()}
    seconds = alternate(
        {name: partial(run, texts) for name, run in contenders.items()}, int(rounds)
    )
    print(
        "| Engine | Tokens/s | Least cosine | Of 32 texts, changed when alone |\n|---|---|---|---|"
    )
    for name, run in contenders.items():
        cosine = (vectors[name] * vectors["samebits float32"]).sum(axis=1).min()
        changed = sum((run([texts[row]])[0] != vectors[name][row]).any() for row in range(32))
        print(f"| {name} | {tokens / seconds[name]:,.0f} | {cosine:.4f} | {changed} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
