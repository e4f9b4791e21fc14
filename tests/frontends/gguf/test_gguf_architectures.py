"""Each architecture against `transformers` and llama.cpp: see tools/gguf_architectures.py."""

import functools

import lora
import numpy as np
import pytest
from effort import LONG, long
from gguf_editing import FIXTURES, LLAMA, edited, tokens_run
from numpy.testing import assert_allclose

from opweave import dsl
from opweave.errors import DeviceError
from opweave.frontends import gguf
from opweave.frontends.gguf import architectures, layers

FOLDER = FIXTURES / "architectures"
DECODERS = sorted(path.stem for path in FOLDER.glob("*.gguf") if path.stem != "bert")
WITH_EXPERTS = ["gpt-oss", "mixtral", "qwen2moe", "qwen3moe"]
# Between them, these have every kind of layer.
VARIED = DECODERS if LONG else ["gpt-oss", "mamba2"]
NOISE = 0.004  # Keys and values are kept as f16.


@functools.cache
def loaded(name, **options):
    return gguf.Model(FOLDER / f"{name}.gguf", activations="float", **options)


def tokens_of(name):
    return np.load(FOLDER / f"{name}.npz")["tokens"].tolist()


def assert_recorded(name, rows, noise=NOISE):
    """Of the last rows."""
    for peer in ("transformers", "llama_cpp"):
        want = np.load(FOLDER / f"{name}.npz")[peer]
        assert_allclose(np.asarray(rows)[-len(want) :, : want.shape[1]], want, atol=noise)


def one_at_a_time(model, tokens):
    return [model.next_logits(tokens[:end]) for end in range(len(tokens) - 5, len(tokens) + 1)]


@pytest.mark.parametrize("name", DECODERS)
def test_the_logits_of_a_prompt_are_the_peers(name):
    assert_recorded(name, loaded(name).logits(tokens_of(name)))


@pytest.mark.parametrize("name", DECODERS if LONG else [*VARIED, "gemma2"])
def test_the_logits_of_single_tokens_are_the_peers(name):
    assert_recorded(name, one_at_a_time(loaded(name), tokens_of(name)))


@long
@pytest.mark.parametrize("device", ["vulkan", "cuda", *["opencl"] * LONG])
@pytest.mark.parametrize("name", DECODERS)
def test_the_logits_on_a_gpu_are_the_peers(name, device):
    try:
        model, tokens = loaded(name, device=device), tokens_of(name)
    except DeviceError as error:
        pytest.skip(error.message)
    assert_recorded(name, one_at_a_time(model, tokens))
    batch = model.batch([tokens[:-6], tokens[:3]])
    assert_recorded(name, [batch.step([token, 5])[0] for token in tokens[-6:]])


def test_an_encoder_gives_the_peers_embeddings_and_no_logits():
    model, texts = loaded("bert"), ["The class of an Object.", "naïve"]
    spellings = [*map(model.tokenizer.spelling, model.tokenizer.encode("Ïf"))]
    assert spellings == ["[CLS]", "\N{LOWER ONE EIGHTH BLOCK}if", "[SEP]"]
    hidden = dsl.graph(model.transformer.hidden, inputs=["i64[length]"])
    assert_recorded("bert", hidden(np.array(tokens_of("bert"))))
    means = [np.mean(np.asarray(hidden(np.array(model.tokenizer.encode(x)))), 0) for x in texts]
    want = means / np.linalg.norm(means, axis=1, keepdims=True)
    assert_allclose(model.embed(texts, pooling="mean"), want, atol=1e-5)
    with pytest.raises(gguf.ModelError, match="no logits"):
        model.generate("a")


@pytest.mark.parametrize("name", VARIED)
def test_sequences_of_different_lengths_run_together_and_share_a_prefix(name, monkeypatch):
    model, tokens, counts = loaded(name), tokens_of(name), tokens_run(monkeypatch)
    batch = model.batch([tokens[:34], [*tokens[:20], 7, 8], tokens[:20], [9, 9]])
    assert sum(counts) == 34 + 2 + 2
    assert_recorded(name, [batch.step([token, 1, 2, 3])[0] for token in tokens[34:]])
    batch.keep([3, 1, 1])
    got = batch.step([4, 5, 6])
    assert_allclose(got, [model.logits(x)[-1] for x in batch.tokens], atol=NOISE)


def test_many_prompts_give_what_each_gives_alone():
    model, prompts = loaded("gpt-oss"), ["the class", "the class of the object is", "if"]
    alone = ["".join(model.generate(x, 9)) for x in prompts]
    assert model.generate_many(prompts, 9) == alone
    stop = max(alone, key=len)[2:4]
    assert model.generate_many(prompts, 9, stop=stop) == [x.split(stop)[0] for x in alone]


def test_a_window_bounds_the_cache_and_a_model_can_still_go_back():
    model = loaded("gemma2")
    tokens = np.random.default_rng(0).integers(384, size=1000).tolist()
    want = np.asarray(dsl.graph(model.transformer.hidden)(np.array(tokens)))
    for end in (520, *range(521, 530), 1000, 700, 30):
        got = model.next_logits(tokens[:end])
        assert_allclose(got, model._runner.logits(want[end - 1 : end])[0], atol=NOISE)
        if end == 1000:
            local, whole = (x[0].shape[2] for x in model._cache.buffers)
            assert local <= 12 + 512 < 1000 <= whole


def test_a_recurrent_state_is_not_reused_for_another_prompt():
    model, tokens = loaded("mamba2"), tokens_of("mamba2")
    model.next_logits([*tokens[:30], 1, 2])
    assert_recorded("mamba2", one_at_a_time(model, tokens))


def test_an_eight_bit_cache_adds_little_noise():
    model, tokens = loaded("qwen3", cache="int8"), tokens_of("qwen3")
    assert_recorded("qwen3", one_at_a_time(model, tokens), 0.05)
    assert model._cache.buffers[0][0].dtype == np.int8


def test_layers_that_are_alike_compile_once():
    model = gguf.Model(FOLDER / "gemma3.gguf")  # Five layers have a window, and the sixth has none.
    model.logits([1, 2, 3])
    assert len(model._runner._family._code) == 4  # With the embedding and the logits.


def test_a_user_can_add_an_architecture(tmp_path, monkeypatch):
    monkeypatch.setitem(architectures.ARCHITECTURES, "mine", None)

    @gguf.architecture("mine")
    def mine(settings):
        rotation = layers.Rotation(settings, neighbours=True)

        def layer(t):
            return [
                layers.Block(layers.Attention(t, rotation), layers.Norm(t, "attn_norm")),
                layers.Block(layers.Gated(t), layers.Norm(t, "ffn_norm")),
            ]

        return layers.Network(layers.Embedding(settings), layer, layers.Output(settings, scale=2))

    plain = gguf.Model(LLAMA, activations="float")
    file = plain.transformer.settings.file
    keys = {f"mine.{key}": file.get(f"llama.{key}", object) for key in file.keys_under("llama.")}
    path = edited(LLAMA, tmp_path, keys | {"general.architecture": "mine"})
    got = gguf.Model(path, activations="float").logits([5, 6])
    assert_allclose(got, 2 * plain.logits([5, 6]), atol=1e-5)


@pytest.mark.parametrize("name", sorted({*DECODERS} - {*WITH_EXPERTS}) if LONG else ["gemma2"])
def test_the_gradient_of_adapters_agrees_with_differences(name):
    network, window = loaded(name).transformer, np.array(tokens_of(name)[:18])
    adapters = lora.new_adapters(network, 2, rng := np.random.default_rng(0))
    adapters = {key: x + np.float32(0.02) for key, x in adapters.items()}
    graph = dsl.graph(dsl.value_and_grad(lambda x: lora.loss_of(x, network, window)))
    way = {key: rng.normal(0, 1e-3, x.shape).astype(np.float32) for key, x in adapters.items()}
    above, below = (graph({k: x + s * way[k] for k, x in adapters.items()})[0] for s in (1, -1))
    slope = sum(np.vdot(x, way[key]) for key, x in graph(adapters)[1].items())
    assert_allclose((float(above) - float(below)) / 2, slope, rtol=0.02)
