"""Saves a Hugging Face text generator, with its KV cache, as a file that runs without PyTorch.

python examples/ship_generator.py distilbert/distilgpt2 model.opweave
python examples/gpt2_saved.py model.opweave --prompt "The meaning of life is"

The model is any decoder whose layers all attend to the whole context.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.export import Dim

from opweave.frontends.pytorch import from_exported

Layers = Sequence[tuple[torch.Tensor, torch.Tensor]]  # Keys and values: [heads, context, size].


class CacheInArguments(transformers.Cache):
    """Writes each layer's new keys and values into the caller's tensors."""

    def __init__(self, tensors: Layers, positions: torch.Tensor, end: int) -> None:
        super().__init__(layers=[])
        self.tensors, self.positions, self.end = tensors, positions, end

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, layer: int, *_: Any, **__: Any
    ) -> Any:
        pairs = zip(self.tensors[layer], (keys, values), strict=True)
        return [
            kept.index_copy_(1, self.positions, new[0]).narrow(1, 0, self.end)[None]
            for kept, new in pairs
        ]


class Step(torch.nn.Module):
    """The logits that follow `tokens`, which come after `start` tokens that are in the cache."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor, start: int, cache: Layers) -> torch.Tensor:
        end = start + tokens.shape[0]
        positions = start + torch.arange(tokens.shape[0])
        is_seen = torch.arange(end) <= positions[:, None]
        return self.model(
            tokens[None],
            position_ids=positions[None],
            attention_mask=is_seen[None, None],
            past_key_values=CacheInArguments(cache, positions, end),
            logits_to_keep=1,
        ).logits[0, 0]


@torch.no_grad()
def as_graph(model: Any, context: int, quantize: str | None = None) -> Any:
    tokens = torch.zeros(3, dtype=torch.int64)
    sample = model(tokens[None], use_cache=True).past_key_values
    if any(sample.is_sliding):
        raise ValueError("the model has layers with a sliding window")
    cache = [
        tuple(x.new_zeros(x.shape[1], context, x.shape[3]) for x in (layer.keys, layer.values))
        for layer in sample.layers
    ]
    shapes = [{0: Dim.DYNAMIC}, Dim.DYNAMIC, [(None, None)] * len(cache)]
    program = torch.export.export(Step(model), (tokens, 2, cache), dynamic_shapes=shapes)
    return from_exported(program, quantize=quantize)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Saves a text generator for gpt2_saved.py.")
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("file", type=Path, help="its tokenizer goes in FILE.tokenizer.json")
    parser.add_argument("--context", type=int, default=1024, help="the most tokens in a text")
    parser.add_argument("--quantize", choices=["int8"])
    args = parser.parse_args(argv)
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        as_graph(model, args.context, args.quantize).compile().save(args.file)
        tokenizer.backend_tokenizer.save(f"{args.file}.tokenizer.json")
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
