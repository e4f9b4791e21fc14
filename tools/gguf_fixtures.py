"""Makes tests/fixtures/gguf: two tiny random models, and what llama.cpp computes with them.

python tools/gguf_fixtures.py path/to/llama.cpp path/to/build/bin

llama.cpp's converter and quantiser write the files. The logits come from its run of the same
weights, dequantised, so that they hold no noise from rounded activations. It needs `sentencepiece`.
"""

import argparse
import json
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import sentencepiece
import torch
import transformers

ROOT = Path(__file__).resolve().parent.parent
FIXTURES = ROOT / "tests/fixtures/gguf"
CORPUS = "\n".join(topics.values()).splitlines()
TEXT = "It's 12345 o'clock:\n\n  naïve 日本語 🦙\tand  the class of the object.\n" * 4
VOCABULARY, WINDOW = 384, 64
TEMPLATE = """\
{% for message in messages %}
<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}"""


def llama(folder):
    """With SentencePiece, Llama 3's RoPE scaling, and a tied embedding."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_prefix=folder / "tokenizer",
        model_type="bpe",
        vocab_size=VOCABULARY,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
    )
    scaling = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 32}
    scaling |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    encodings = {"attn_q": "q4_1", "attn_k": "q5_0", "attn_v": "f16", "attn_output": "q5_1"}
    options = {"rope_parameters": scaling, "tie_word_embeddings": True}
    return transformers.LlamaConfig, sizes | options, "Q4_0", encodings | {"ffn_up": "bf16"}


def qwen2(folder):
    """With byte-level BPE, a chat template, biases, and the K formats."""
    tokenizer = transformers.Qwen2Tokenizer().train_new_from_iterator(
        CORPUS, VOCABULARY, new_special_tokens=["<|im_start|>", "<|im_end|>"]
    )
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    return transformers.Qwen2Config, sizes, "Q4_K_S", {"attn_k": "q5_k", "attn_v": "q6_k"}


def save_random_model(folder, config):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        spread = parameter.shape[1] ** -0.5 if parameter.ndim == 2 else 0.2
        torch.nn.init.normal_(parameter, float("norm" in name), spread)
    model.save_pretrained(folder)


def convert(source, folder, path):
    sys.path.insert(0, str(source))
    from conversion.base import TextModel

    # The converter knows a pre-tokenizer by the tokens of its published vocabulary.
    TextModel.get_vocab_base_pre = lambda self, tokenizer: "qwen2"
    sys.argv[1:] = [str(folder), "--outtype", "f32", "--outfile", str(path), "--model-name", "tiny"]
    runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")


def make(describe, folder, source, binaries):
    def run(program, *arguments):
        subprocess.run([binaries / program, *map(str, arguments)], check=True)

    kind, options, encoding, exceptions = describe(folder)
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = kind(vocab_size=VOCABULARY, max_position_embeddings=640, **heads, **options)
    save_random_model(folder, config)
    floats, text, saved = folder / "floats.gguf", folder / "text", folder / "logits"
    convert(source, folder, floats)
    path = FIXTURES / f"{describe.__name__}.gguf"
    flags = [x for pair in exceptions.items() for x in ("--tensor-type", "=".join(pair))]
    run("llama-quantize", *flags, floats, path, encoding)
    run("llama-quantize", "--allow-requantize", path, floats, "F32")
    text.write_text(TEXT, "utf-8")
    flags = ["-c", WINDOW, "-b", WINDOW, "--chunks", 1, "-fa", "off", "-t", 1, "--no-escape"]
    run("llama-perplexity", "-m", floats, "-f", text, *flags, "--save-all-logits", saved)
    read_saved_logits = runpy.run_path(str(ROOT / "benchmarks/llama.py"))["read_saved_logits"]
    (tokens,), (logits,) = read_saved_logits(saved)
    np.save(path.with_suffix(".npy"), logits[-8:].astype(np.float32))
    path.with_suffix(".json").write_text(json.dumps({"text": TEXT, "tokens": tokens.tolist()}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path, help="llama.cpp's source")
    parser.add_argument("binaries", type=Path, help="with llama-quantize and llama-perplexity")
    given = parser.parse_args()
    for describe in (llama, qwen2):
        with tempfile.TemporaryDirectory() as folder:
            make(describe, Path(folder), given.source.resolve(), given.binaries.resolve())
