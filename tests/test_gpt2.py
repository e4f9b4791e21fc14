"""examples/gpt2.py on a tiny random model, against transformers."""

import os
import shutil
import subprocess
import sys

import gpt2
import numpy as np
import pytest
import tokenizers
import torch
from transformers import GPT2Config, GPT2LMHeadModel

CONTEXT, VOCABULARY = 96, 256


def byte_tokenizer():
    """One token for each byte, so that most characters span several."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    made = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    return made


def random_model(**options):
    torch.manual_seed(0)
    sizes = dict(n_positions=CONTEXT, vocab_size=VOCABULARY, n_embd=48, n_head=3, n_layer=2)
    made = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=None, eos_token_id=None, **options))
    for parameter in made.parameters():  # Fresh biases are 0 and norms 1, which would hide faults.
        parameter.data += 0.2 * torch.randn_like(parameter)
    return made.eval()


@pytest.fixture(scope="module")
def reference():
    return random_model()


@pytest.fixture(scope="module")
def folder(reference, tmp_path_factory):
    path = tmp_path_factory.mktemp("gpt2")
    reference.save_pretrained(path)
    byte_tokenizer().save(str(path / "tokenizer.json"))
    return str(path)


@pytest.fixture(scope="module")
def model(folder):
    return gpt2.GPT2.load(folder)


def greedy(reference, prompt, count):
    tokens, logits = list(prompt), []
    with torch.no_grad():
        for _ in range(count):
            logits.append(reference(torch.tensor([tokens])).logits[0, -1].numpy())
            tokens.append(int(logits[-1].argmax()))
    return tokens[len(prompt) :], np.stack(logits)


# Long prompts come first, so that later ones find stale rows in the cache.
@pytest.mark.parametrize(("length", "count"), [(CONTEXT, 1), (77, 20), (7, 20), (1, 20)])
def test_any_prompt_matches_transformers_with_one_compile(model, reference, length, count):
    prompt = np.random.default_rng(length).integers(VOCABULARY, size=length).tolist()
    tokens, logits = zip(*model.generate(prompt, count), strict=True)
    wanted_tokens, wanted_logits = greedy(reference, prompt, count)
    assert list(tokens) == wanted_tokens
    np.testing.assert_allclose(logits, wanted_logits, atol=1e-4)
    assert model.prefill.cache_info().misses == 1
    assert model.decode.cache_info().misses <= 1


def test_a_variant_stored_in_bf16(tmp_path):
    variant = random_model(
        tie_word_embeddings=False, scale_attn_by_inverse_layer_idx=True, activation_function="gelu"
    )
    variant.bfloat16().save_pretrained(tmp_path)
    errors, same = gpt2.compare(gpt2.GPT2.load(str(tmp_path)), variant.float(), [5, 6, 7], 1)
    assert same and errors.max() < 1e-4


def test_compare_notices_another_model(model):
    errors, same = gpt2.compare(model, random_model(scale_attn_weights=False), [5, 6, 7], 20)
    assert errors.max() > gpt2.TOLERANCE and not same


def test_the_command_streams_and_reports(folder, reference, capsys):
    assert gpt2.main(["--model", folder, "--prompt", "héllo", "--tokens", "12"]) == 0
    out, err = capsys.readouterr()
    tokenizer = byte_tokenizer()
    text = tokenizer.decode(greedy(reference, tokenizer.encode("héllo").ids, 12)[0])
    assert out == "héllo" + text.removesuffix("\N{REPLACEMENT CHARACTER}") + "\n"
    assert "12 tokens; first token after" in err and "tokens/s" in err


def test_the_check_passes(folder, capsys):
    assert gpt2.main(["--model", folder, "--check", "--prompt", "hello", "--tokens", "5"]) == 0
    assert "the same 5 tokens" in capsys.readouterr().out


def test_characters_are_never_split():
    tokenizer = byte_tokenizer()
    tokens = tokenizer.encode("aé語🙂語").ids[:-1]
    assert list(filter(None, gpt2.whole_characters(tokenizer, tokens))) == list("aé語🙂")


@pytest.mark.parametrize(
    ("prompt", "count", "message"),
    [("", 5, "the prompt is empty"), ("x" * 97, 1, "context of 96"), ("x" * 90, 8, "do not fit")],
    ids=["empty", "long prompt", "long continuation"],
)
def test_a_prompt_that_cannot_be_continued(folder, capsys, prompt, count, message):
    assert gpt2.main(["--model", folder, "--prompt", prompt, "--tokens", str(count)]) == 1
    out, err = capsys.readouterr()
    assert not out and message in err


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_damaged_or_missing_file(folder, tmp_path, capsys, name):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    path, argv = tmp_path / name, ["--model", str(tmp_path), "--prompt", "x"]
    path.write_bytes(path.read_bytes()[:-9])
    assert gpt2.main(argv) == 1
    assert "damaged" in capsys.readouterr().err
    path.unlink()
    assert gpt2.main(argv) == 1
    assert f"has no {name}" in capsys.readouterr().err


def test_a_saved_model_gives_the_same_text_without_mlir(folder, tmp_path, capsys):
    path, prompt = str(tmp_path / "tiny.opweave"), ["--prompt", "héllo", "--tokens", "12"]
    assert gpt2.main(["--model", folder, "--save", path, *prompt]) == 0
    (tmp_path / "torch_mlir.py").write_text("raise ImportError")
    search = os.pathsep.join([str(tmp_path), *sys.path])
    command = [sys.executable, gpt2.__file__.replace("gpt2.py", "gpt2_saved.py"), path, *prompt]
    text = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": search}).decode()
    # The two differ in how many broken characters they hold back at the end.
    ending = "\N{REPLACEMENT CHARACTER}\n"
    assert text.rstrip(ending) == capsys.readouterr().out.rstrip(ending) != "héllo"
