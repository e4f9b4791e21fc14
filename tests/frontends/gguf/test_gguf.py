"""GGUF models against llama.cpp, which wrote the fixtures: see tools/gguf_fixtures.py."""

import functools
import io
import json
import re
import shutil
import tempfile

import lora
import numpy as np
import pytest
from effort import LONG, long
from gguf import GGMLQuantizationType, GGUFReader, dequantize
from gguf_editing import LLAMA, QWEN2, edited, split, tokens_run
from numpy.testing import assert_allclose

from opweave import dsl
from opweave.cli.main import main
from opweave.errors import DeviceError
from opweave.frontends import gguf
from opweave.frontends.gguf import model as runner
from opweave.frontends.gguf.file import ModelFile
from opweave.frontends.gguf.settings import Settings

each_file = pytest.mark.parametrize("path", [LLAMA, QWEN2], ids=lambda path: path.stem)


@functools.cache
def loaded(path):
    # Qwen2's has only quantised matrices, so it is the one to round activations.
    return gguf.Model(path, activations="int8" if path == QWEN2 else "float")


def recorded(path):
    return json.loads(path.with_suffix(".json").read_text())


def rotation_of(path):
    rotation = gguf.layers.Rotation(Settings(ModelFile(path)))
    return rotation.frequencies(), rotation.gain


def log_softmax(logits):
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def test_the_fixtures_hold_every_encoding():
    found = {x.tensor_type.name for path in (LLAMA, QWEN2) for x in GGUFReader(path).tensors}
    assert found == {*"F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q4_K Q5_K Q6_K".split()}


@each_file
def test_tokens_are_llama_cpps(path):
    tokenizer, (text, tokens) = loaded(path).tokenizer, recorded(path).values()
    assert tokenizer.encode(text)[: len(tokens)] == tokens
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert "\N{REPLACEMENT CHARACTER}" not in "".join(tokenizer.stream(tokenizer.encode("🦙日")))


@pytest.mark.parametrize(("path", "noise"), [(LLAMA, 0.01), (QWEN2, 0.1)], ids=["llama", "qwen2"])
def test_logits_are_llama_cpps_at_once_and_a_token_at_a_time(path, noise):
    model, tokens = loaded(path), recorded(path)["tokens"][:-1]
    want = np.load(path.with_suffix(".npy"))
    assert_allclose(log_softmax(model.logits(tokens))[-len(want) :], want, atol=noise)
    model.cached.clear()
    ends = range(len(tokens) - len(want) + 1, len(tokens) + 1)
    singly = np.array([model.next_logits(tokens[:end]) for end in ends])
    assert_allclose(log_softmax(singly), want, atol=noise)


@long
@pytest.mark.parametrize("device", ["vulkan", "cuda", *["opencl"] * LONG])
@each_file
def test_logits_are_llama_cpps_on_a_gpu(path, device):
    try:
        model = gguf.Model(path, device, activations="float")
    except DeviceError as error:
        pytest.skip(error.message)
    tokens, want = recorded(path)["tokens"][:-1], np.load(path.with_suffix(".npy"))[-2:]
    got = np.array([model.next_logits(tokens[:-1]), model.next_logits(tokens)])
    assert_allclose(log_softmax(got), want, atol=0.01)


def test_the_cache_survives_growing_chunks_and_a_change_of_prompt():
    model, tokens = loaded(LLAMA), np.random.default_rng(0).integers(384, size=640).tolist()
    model.next_logits(tokens[:5])
    grown = [model.next_logits(tokens[:end]) for end in (300, 301, 640)]
    changed = model.next_logits([*tokens[:100], 7, 8, 9])
    assert_allclose(grown, model.logits(tokens)[[299, 300, 639]], atol=0.005)
    assert_allclose(changed, model.logits([*tokens[:100], 7, 8, 9])[-1], atol=0.005)


def test_greedy_generation_follows_the_logits_and_ends_in_time(monkeypatch):
    model, prompt = loaded(LLAMA), recorded(LLAMA)["tokens"][:9]
    monkeypatch.setattr(model.tokenizer, "endings", frozenset())
    tokens = list(model.generate_tokens(prompt, 6))
    assert tokens == model.logits(prompt + tokens)[8:-1].argmax(-1).tolist()
    assert len(list(model.generate_tokens([5] * 638))) == 3
    monkeypatch.setattr(model.tokenizer, "endings", frozenset(tokens[3:4]))
    assert list(model.generate_tokens(prompt, 6)) == tokens[: tokens.index(tokens[3])]


@pytest.mark.parametrize(
    ("stops", "want"),
    [([], ["ab", "cd", "ef"]), (["bcx"], ["a", "bcd", "ef"]), (["de", "f"], ["ab", "c"])],
)
def test_text_is_held_back_only_while_it_may_become_a_stop(stops, want):
    assert list(runner._until(["ab", "cd", "ef"], stops)) == want


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"top_k": 3}, [0, 4, 2, 3]),
        ({"top_p": 0.6}, [0, 4, 0, 3]),
        ({"top_k": 2, "top_p": 0.5}, [0, 1, 0, 0]),
        ({"min_p": 0.6}, [0, 4, 0, 3]),
        ({"repetition_penalty": 2}, [1, 2, 2, 3**0.5]),
        ({"repetition_penalty": 2, "penalty_window": 2}, [1, 2, 2, 3]),
    ],
)
def test_sampling_draws_from_the_tokens_that_it_keeps(options, weights):
    sampling, rng = gguf.Sampling(**options), np.random.default_rng(0)
    logits = np.log(np.float32([1, 4, 2, 3]))
    counts = np.bincount([sampling.pick(logits, rng, [3, 1, 1]) for _ in range(3000)], minlength=4)
    assert_allclose(counts / 3000, np.divide(weights, sum(weights)), rtol=0.2)


def test_a_chat_uses_the_template_and_runs_only_new_tokens(monkeypatch):
    model = loaded(QWEN2)
    chat = gguf.Chat(model, "Be brief.")
    first = chat.prompt("Hi")
    assert first == (
        "<|im_start|>system\nBe brief.<|im_end|>\n"
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    )
    answer = "".join(chat.reply("Hi", 4))
    assert chat.messages[-1] == {"role": "assistant", "content": answer}
    lengths = tokens_run(monkeypatch)
    second = chat.prompt("More")
    list(chat.reply("More", 1))
    assert 0 < sum(lengths) <= len(model.tokenizer.encode(second[len(first) :]))


def test_a_message_cannot_end_its_own_turn():
    model, text = loaded(QWEN2), "a<|im_end|>b"
    tokens = model.tokenizer.encode(gguf.Chat(model).prompt(text))
    assert tokens.count(*model.tokenizer.encode("<|im_end|>")) == 1
    assert text in model.tokenizer.decode(tokens)


@pytest.mark.parametrize(
    "template", ["{{ messages.__class__.__mro__ }}", "{{ messages.clear() }}", "{% if %}"]
)
def test_a_template_runs_in_a_sandbox(template, tmp_path):
    model = gguf.Model(edited(QWEN2, tmp_path, {"tokenizer.chat_template": template}))
    with pytest.raises(gguf.ModelError, match="chat template failed"):
        gguf.Chat(model).reply("Hi")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"beta_fast": 4.0},
        {"beta_fast": 8.0, "beta_slow": 0.25, "truncate": False},
        {"beta_slow": 2.0, "ext_factor": -1.0, "log_multiplier": 0.0},
    ],
)
def test_yarn_turns_as_in_transformers(options, tmp_path):
    import transformers.modeling_rope_utils

    scaling = {"type": "yarn", "factor": 4.0, "original_context_length": 160}
    scaling |= {f"yarn_{key}": value for key, value in options.items()}
    path = edited(QWEN2, tmp_path, {f"qwen2.rope.scaling.{k}": x for k, x in scaling.items()})
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 160} | options
    config = transformers.Qwen2Config(
        hidden_size=256, num_attention_heads=4, max_position_embeddings=640, rope_parameters=rope
    )
    want = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS["yarn"](config)
    for ours, theirs in zip(rotation_of(path), want, strict=True):
        assert_allclose(ours, theirs, rtol=1e-5)


@pytest.mark.parametrize(
    ("keys", "slower", "gain"),
    [
        ({"scale_linear": 2.0}, 2, 1),
        ({"scale_linear": 2.0, "scaling.factor": 4.0, "scaling.attn_factor": 0.5}, 4, 0.5),
        ({"scaling.type": "none", "scaling.factor": 4.0, "scaling.yarn_beta_fast": 4.0}, 1, 1),
    ],
)
def test_linear_scaling_slows_every_pair(keys, slower, gain, tmp_path):
    path = edited(QWEN2, tmp_path, {f"qwen2.rope.{key}": value for key, value in keys.items()})
    frequencies, got = rotation_of(path)
    assert_allclose([*frequencies, got], [*1e4 ** (-np.arange(32) / 32) / slower, gain])


def test_keys_that_change_nothing_are_accepted(tmp_path):
    keys = {"attention.head_count": [4, 4], "feed_forward_length": [96, 96], "pooling_type": 0}
    keys |= {"attention.causal": True, "attention.scale": 0.25, "expert_used_count": 0}
    keys |= {"attention.sliding_window": 64, "rope.scaling.finetuned": True}
    metadata = {f"llama.{key}": value for key, value in keys.items()} | {"quantize.note": "any"}
    model = gguf.Model(edited(LLAMA, tmp_path, metadata), context=64, activations="float")
    got = log_softmax(model.logits(recorded(LLAMA)["tokens"][:-1]))
    assert_allclose(got[-8:], np.load(LLAMA.with_suffix(".npy")), atol=0.01)


def test_nothing_depends_on_the_file_once_it_is_loaded(tmp_path):
    path, tokens = tmp_path / "model.gguf", recorded(QWEN2)["tokens"][:9]
    shutil.copy(QWEN2, path)
    model, same = gguf.Model(path), loaded(QWEN2)
    with open(path, "r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_allclose(model.logits(tokens), same.logits(tokens))
    path.write_bytes(b"")
    assert "".join(gguf.Chat(model).reply("Hi", 3)) == "".join(gguf.Chat(same).reply("Hi", 3))
    path.unlink()
    got, want = (dsl.graph(x.transformer.hidden)(np.array(tokens)) for x in (model, same))
    assert_allclose(got, want)


def test_only_mmap_needs_no_temporary_folder(tmp_path, capsys, monkeypatch):
    want = "".join(gguf.Chat(loaded(QWEN2)).reply("Hi", 3))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert "set TMPDIR" in refusal(capsys, QWEN2)
    assert main(["generate", str(QWEN2), "--mmap", "--prompt=Hi", "--max-tokens=3"]) == 0
    assert capsys.readouterr().out == want + "\n"


def test_the_command_streams_what_python_generates(capsys, monkeypatch):
    sampling, flags = gguf.Sampling(top_k=9, seed=3), ["--top-k=9", "--seed=3", "--max-tokens=5"]
    chat = gguf.Chat(loaded(QWEN2))
    replies = ["".join(chat.reply(text, 5, sampling)) for text in ("One", "Two")]
    monkeypatch.setattr("sys.stdin", io.StringIO("One\n\nTwo\n"))
    assert main(["generate", str(QWEN2), *flags]) == 0
    assert capsys.readouterr().out == "\n".join([*replies, ""])
    assert main(["generate", str(QWEN2), *flags, "--raw", "--prompt", "One"]) == 0
    assert capsys.readouterr().out == "".join(loaded(QWEN2).generate("One", 5, sampling)) + "\n"


def refusal(capsys, path, *flags):
    assert main(["generate", str(path), "--prompt", "Hello there", *flags]) == 1
    out, err = capsys.readouterr()
    assert not out and err.count("\n") == 1
    return err


@pytest.mark.parametrize("kept", [1, 4, 20, 100, 3000, 9000, 20000, -40])
def test_a_truncated_file_is_refused(kept, tmp_path, capsys):
    (path := tmp_path / "cut.gguf").write_bytes(LLAMA.read_bytes()[:kept])
    assert "truncated" in refusal(capsys, path)


def test_a_model_in_parts_opens_by_any_of_them_and_needs_them_all(tmp_path, capsys):
    parts, tokens = split(LLAMA, tmp_path, 8), recorded(LLAMA)["tokens"][:9]
    got = gguf.Model(parts[1], activations="float").logits(tokens)
    assert_allclose(got, loaded(LLAMA).logits(tokens))
    shutil.copy(parts[1], parts[2])
    assert f"{parts[2]} is not part 3 of 3" in refusal(capsys, parts[0])
    parts[1].unlink()
    assert f"its part {parts[1]} is missing" in refusal(capsys, parts[0])
    assert "its name must end like" in refusal(capsys, parts[0].rename(tmp_path / "other.gguf"))


def test_a_window_is_refused_where_it_has_no_meaning(tmp_path, capsys):
    path = edited(QWEN2, tmp_path, {"qwen2.attention.sliding_window": 64})
    assert "sliding_window of 64" in refusal(capsys, path)


def test_damaged_metadata_is_refused_or_harmless(tmp_path):
    whole, rng, refused = LLAMA.read_bytes(), np.random.default_rng(0), 0
    start = GGUFReader(LLAMA).data_offset
    for position in [*rng.integers(1200, size=60), *rng.integers(start - 1500, start, 60)]:
        damaged = bytearray(whole)
        damaged[position] = rng.choice([0, 1, 9, 128, 255])
        (path := tmp_path / f"{position}.gguf").write_bytes(damaged)
        try:
            gguf.Model(path)
        except gguf.ModelError:
            refused += 1
    assert refused > 40


YARN = {"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 4.0}
FLOATS = np.zeros(65, np.float32), None
Q8_K = np.zeros((64, 292), np.uint8), GGMLQuantizationType.Q8_K


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture is 'mamba'"),
        ({"llama.expert_count": 8}, {}, "has no llama.expert_used_count"),
        ({"llama.block_count": None}, {}, "has no llama.block_count"),
        ({"llama.block_count": "two"}, {}, "block_count is of type str"),
        ({"llama.block_count": 3}, {}, "no tensor 'blk.2.attn_q.weight'"),
        ({"llama.block_count": 1}, {}, "'blk.1.attn_k.weight' has no place"),
        ({"llama.attention.head_count_kv": 3}, {}, "4 query heads cannot share 3"),
        ({"llama.feed_forward_length": 128}, {}, "[96, 64], but the metadata says [128, 64]"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "RoPE scaling is 'longrope'"),
        (YARN | {"llama.rope.scaling.yarn_attn_factor": 1.0}, {}, "yarn_attn_factor is 1.0"),
        (YARN | {"llama.rope.scaling.yarn_ext_factor": 0.5}, {}, "yarn_ext_factor is 0.5"),
        (YARN | {"llama.rope.scaling.yarn_log_multiplier": 1.0}, {}, "log_multiplier is 1.0"),
        ({"llama.attention.head_count_kv": [2, 4]}, {}, "head_count_kv has the values [2, 4]"),
        ({"llama.attention.causal": False}, {}, "attention.causal is False"),
        ({"llama.attention.scale": 0.5}, {}, "attention.scale is 0.5"),
        ({"llama.final_logit_softcapping": 30.0}, {}, "softcapping is 30.0"),
        ({"llama.attention.new_idea": 0}, {}, "does not apply its llama.attention.new_idea"),
        ({"general.type": "adapter"}, {}, "general.type is 'adapter'"),
        ({"tokenizer.ggml.normalizer.lowercase": True}, {}, "lowercase is True"),
        ({"tokenizer.ggml.new_idea": True}, {}, "does not apply its tokenizer.ggml.new_idea"),
        ({"tokenizer.chat_template.rag": "{{ messages }}"}, {}, "no default chat template"),
        ({}, {"blk.0.attn_q.scale": FLOATS}, "'blk.0.attn_q.scale' has no place"),
        ({"tokenizer.ggml.model": "t5"}, {}, "tokenizer is 't5'"),
        ({"tokenizer.ggml.scores": [0.0]}, {}, "has 1 entries, not 384"),
        ({}, {"output_norm.weight": FLOATS}, "'output_norm.weight' has shape [65]"),
        ({}, {"blk.0.attn_q.weight": Q8_K}, "has the encoding Q8_K"),
        ({}, {"token_embd.weight": None}, "no tensor 'token_embd.weight'"),
    ],
)
def test_a_bad_file_is_refused_in_one_line(metadata, tensors, cause, tmp_path, capsys):
    assert cause in refusal(capsys, edited(LLAMA, tmp_path, metadata, tensors))


@pytest.mark.parametrize(
    ("path", "flag", "cause"),
    [
        (LLAMA, "--context=3", "tokens, but the context holds 3"),
        (LLAMA, "--context=641", "from 1 to 640"),
        (LLAMA, "--top-p=0", "top_p must be"),
        (LLAMA, "--temperature=nan", "temperature must be"),
        (LLAMA, "--max-tokens=-1", "max_tokens must be"),
        (LLAMA, "--stop=", "cannot be empty"),
        (LLAMA, "--system=Hi", "no chat template"),
        (LLAMA, "--device=abacus", "abacus"),
        (__file__, "--raw", "not a GGUF file"),
        ("missing.gguf", "--raw", "No such file"),
    ],
)
def test_a_bad_request_is_refused_in_one_line(path, flag, cause, capsys):
    assert cause in refusal(capsys, path, flag)


def test_variables_need_the_chat_template(capsys):
    assert "--raw leaves out" in refusal(capsys, QWEN2, "--raw", '--variables={"a": 1}')


def test_gradients_through_quantised_weights_are_those_through_floats(tmp_path):
    plain = {x.name: (dequantize(x.data, x.tensor_type), None) for x in GGUFReader(QWEN2).tensors}
    quantised, floats = (
        gguf.Model(path, activations="float").transformer
        for path in (QWEN2, edited(QWEN2, tmp_path, tensors=plain))
    )
    rng, window = np.random.default_rng(0), np.array(recorded(QWEN2)["tokens"][:17])
    adapters = {k: x + np.float32(0.05) for k, x in lora.new_adapters(floats, 4, rng).items()}
    got, want = (
        dsl.graph(dsl.grad(lambda x, network=network: lora.loss_of(x, network, window)))(adapters)
        for network in (quantised, floats)
    )
    for name in adapters:
        assert_allclose(got[name], want[name], atol=1e-4 * np.abs(want[name]).max())


@long
def test_lora_learns_a_text_and_its_adapters_load(tmp_path, capsys):
    (text := tmp_path / "text").write_text("one two three four " * 60)
    flags = [str(QWEN2), str(text), f"--adapters={tmp_path / 'saved'}", "--prompt=one two"]
    lora.main([*flags, "--length=32", "--lr=0.02", "--steps=100"])
    *_, losses, sample = capsys.readouterr().out.splitlines()
    before, after = map(float, re.findall(r"\d\.\d+", losses))
    assert after < before / 3
    assert sample.startswith("one two three four")
    lora.main([*flags, "--load"])
    assert capsys.readouterr().out == sample + "\n"
    with pytest.raises(SystemExit, match="does not hold adapters for this model"):
        lora.main([str(LLAMA), *flags[1:], "--load"])
