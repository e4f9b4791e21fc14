"""MiniLM with `quantize="int8"`, beside ONNX Runtime's dynamic quantisation of the same model.

Each cosine is the least over the sentences, between a side's embedding and eager mode's in f32.
See docs/pytorch.md.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import quantize_dynamic
from torch_models import TEXT, load
from transformers import AutoTokenizer

NAME, ONNX_NAME = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
SHAPES = [(1, 12), (1, 128), (8, 32), (32, 64)]
ROUNDS, ROUND_SECONDS, LEAST_COSINE = 5, 0.3, 0.99


def quantized_session():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        quantize_dynamic(hf_hub_download(ONNX_NAME, "onnx/model.onnx"), path := Path(folder, "q"))
        return onnxruntime.InferenceSession(path, options)


def embeddings(hidden, mask):
    return (torch.as_tensor(hidden) * mask[..., None]).sum(1)


def milliseconds(sides):
    times = {name: [] for name in sides}
    for name, run in [*sides.items()] * ROUNDS:
        time.sleep(0.1)  # The other side's threads stop spinning.
        end = time.perf_counter() + ROUND_SECONDS
        while (start := time.perf_counter()) < end:
            run()
            times[name].append(time.perf_counter() - start)
    return [1e3 * statistics.median(each) for each in times.values()]


def measure(model, compiled, session, inputs):
    arrays = {name: x.numpy() for name, x in inputs.items()}
    sides = {"ours": lambda: compiled(**inputs)[0], "peer": lambda: session.run(None, arrays)[0]}
    expected = embeddings(model(**inputs)[0], mask := inputs["attention_mask"])
    cosines = [torch.cosine_similarity(embeddings(f(), mask), expected) for f in sides.values()]
    return milliseconds(sides), [float(each.min()) for each in cosines]


def main():
    torch.set_grad_enabled(False)
    model, tokenizer = load("AutoModel", NAME), AutoTokenizer.from_pretrained(NAME)
    compiled = torch.compile(model, backend="opweave", options={"quantize": "int8"})
    session, words, ratios, least = quantized_session(), TEXT.split() * 2, [], 1
    print("| Tokens | opweave (ms) | ONNX Runtime (ms) | Ratio | Our cosine | Its cosine |")
    print("|---|--:|--:|--:|--:|--:|")
    for batch, length in SHAPES:
        texts = [" ".join(words[3 * i :][: length - i % 8]) for i in range(batch)]
        options = {"max_length": length, "truncation": True, "padding": "max_length"}
        inputs = tokenizer(texts, return_tensors="pt", **options)
        (ours, peer), cosines = measure(model, compiled, session, inputs)
        ratios.append(peer / ours)
        least = min(least, cosines[0])
        cells = [f"{batch} x {length}", *(f"{x:.2f}" for x in (ours, peer, ratios[-1]))]
        print("|", " | ".join([*cells, *(f"{x:.4f}" for x in cosines)]), "|", flush=True)
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")
    if not least >= LEAST_COSINE:
        sys.exit(f"a cosine is under {LEAST_COSINE}")


if __name__ == "__main__":
    main()
