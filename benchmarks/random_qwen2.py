"""Saves a Qwen2 of width 1024 with random weights, for llama.cpp's converter.

python benchmarks/random_qwen2.py FOLDER

Its widths are multiples of 256, so quantising it gives the K formats. It needs
`sentencepiece`, to train a small tokenizer, which the converter pads to the model's vocabulary.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import sentencepiece
import torch
import transformers

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("folder", type=Path)
folder = parser.parse_args().folder

config = transformers.Qwen2Config(
    vocab_size=32000,
    hidden_size=1024,
    intermediate_size=2816,
    num_hidden_layers=12,
    num_attention_heads=16,
    num_key_value_heads=4,
    max_position_embeddings=4096,
    tie_word_embeddings=False,
)
torch.manual_seed(0)
model = transformers.Qwen2ForCausalLM(config)
for name, parameter in model.named_parameters():
    if name.endswith("bias"):  # They start as zeros, which would hide a mistake.
        torch.nn.init.normal_(parameter, std=0.1)
model.half().save_pretrained(folder)
sentencepiece.SentencePieceTrainer.train(
    sentence_iterator=iter("\n".join(topics.values()).splitlines()),
    model_prefix=folder / "tokenizer",
    model_type="bpe",
    vocab_size=4000,
    byte_fallback=True,
    minloglevel=2,
)
