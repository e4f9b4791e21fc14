"""Small random models of many families, with fallback off: outputs, gradients and other sizes.

By default only one model's gradients are checked. OPWEAVE_LONG_TESTS=1 runs the rest.
"""

import pytest
import torch
import transformers
from effort import LONG, long
from torch import nn
from torch.testing import assert_close
from torch.utils import _pytree

WIDTHS = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
SMALL = WIDTHS | {"num_hidden_layers": 1}
WORDS = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = SMALL | WORDS | {"num_key_value_heads": 2, "use_cache": False}
TWO_SIDED = WORDS | {"d_model": 32, "decoder_start_token_id": 1, "use_cache": False}
TWO_SIDED |= {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 48))
}


def text(batch, length):
    mask = torch.arange(length) < length - 2 * torch.arange(batch)[:, None]
    return {"input_ids": torch.randint(3, 50, (batch, length)), "attention_mask": mask.long()}


def answer(batch, length):
    return {"decoder_input_ids": torch.randint(3, 50, (batch, length - 2))}


def two_texts(batch, length):
    return text(batch, length) | answer(batch, length)


def image(batch, length):
    return {"pixel_values": torch.randn(batch, 3, 32, 32)}


def spectrogram(batch, length):
    return {"input_features": torch.randn(batch, 8, 24)} | answer(batch, length)


def waveform(batch, length):
    return {"input_values": torch.randn(batch, 20 * length)}


def sequence(batch, length):
    return {"x": torch.randn(batch, length, 16)}


def family(name, **settings):
    config = transformers.AutoConfig.for_model(name, **settings)
    return transformers.AutoModel.from_config(config)


class Layer(nn.Module):
    def __init__(self, layer, copies=1):
        super().__init__()
        self.layer, self.copies = layer, copies

    def forward(self, x):
        return self.layer(*[x] * self.copies)


class MaskedEncoder(nn.TransformerEncoderLayer):
    def __init__(self):
        super().__init__(16, 2, 24, activation="gelu", batch_first=True, norm_first=True)

    def forward(self, x):
        places = torch.arange(x.shape[1])
        padding = places > 4 + torch.arange(x.shape[0])[:, None]
        return super().forward(super().forward(x, None, padding), places > places[:, None])


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding="same"), nn.GroupNorm(2, 8), nn.SiLU()
        )
        self.down = nn.Sequential(nn.AvgPool2d(2), nn.Conv2d(8, 8, 3, 2, 1), nn.InstanceNorm2d(8))
        self.up = nn.Sequential(nn.ConvTranspose2d(8, 4, 2, 2), nn.Upsample(None, 2, "bilinear"))
        self.last = nn.Sequential(nn.Conv2d(12, 8, 1), nn.PReLU(8), nn.PixelShuffle(2))

    def forward(self, pixel_values):
        skip = self.first(pixel_values)
        return self.last(torch.cat([skip, self.up(self.down(skip))], 1))


PATCHES = SMALL | {"image_size": 32, "patch_size": 8}
WAVES = {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
WAVES |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
STAGES = {"hidden_sizes": [16, 32], "depths": [1, 1]}
MODELS = {
    "llama": (lambda: family("llama", **DECODER), text),
    "bert": (lambda: family("bert", **SMALL, **WORDS), text),
    "roberta": (lambda: family("roberta", **SMALL, **WORDS), text),
    "mpnet": (lambda: family("mpnet", **SMALL, **WORDS), text),
    "gemma2": (lambda: family("gemma2", **DECODER, head_dim=8, sliding_window=4), text),
    "bloom": (lambda: family("bloom", **DECODER), text),
    "gptj": (lambda: family("gptj", **DECODER, rotary_dim=4), text),
    "mixtral": (lambda: family("mixtral", **DECODER, num_local_experts=4), text),
    "t5": (lambda: family("t5", **TWO_SIDED, d_kv=8, d_ff=48, num_layers=1), two_texts),
    "bart": (lambda: family("bart", **TWO_SIDED), two_texts),
    "whisper": (
        lambda: family("whisper", **TWO_SIDED, num_mel_bins=8, max_source_positions=12),
        spectrogram,
    ),
    "wav2vec2": (lambda: family("wav2vec2", **SMALL, **WAVES), waveform),
    "vit": (lambda: family("vit", **PATCHES), image),
    "dinov2": (lambda: family("dinov2", **PATCHES | {"image_size": 48}), image),
    "swin": (
        lambda: family(
            "swin", image_size=32, embed_dim=8, depths=[2], num_heads=[2], window_size=4
        ),
        image,
    ),
    "resnet": (lambda: family("resnet", **STAGES, embedding_size=8), image),
    "convnext": (lambda: family("convnext", **STAGES, num_stages=2), image),
    "unet": (UNet, image),
    "lstm": (lambda: Layer(nn.LSTM(16, 8, 2, batch_first=True, bidirectional=True)), sequence),
    "attention": (lambda: Layer(nn.MultiheadAttention(16, 2, batch_first=True), 3), sequence),
    "encoder": (MaskedEncoder, sequence),
    "gru": (lambda: Layer(nn.GRU(16, 8, batch_first=True)), sequence),
    "transformer": (lambda: Layer(nn.Transformer(16, 2, 1, 1, 24, batch_first=True), 2), sequence),
}


pytestmark = pytest.mark.usefixtures("fresh", "tracing_rnns")


def made(name):
    """With weights large enough for every layer to matter, and no neutral scale or shift."""
    model = MODELS[name][0]().eval()
    with torch.no_grad():
        for tensor in model.state_dict().values():
            if tensor.is_floating_point():
                tensor += 0.1 * torch.randn_like(tensor)
    return model, MODELS[name][1]


def strict(model, **settings):
    return torch.compile(model, backend="opweave", options={"fallback": False}, **settings)


def outputs(model, inputs):
    leaves = _pytree.tree_leaves(model(**inputs))
    return [x for x in leaves if isinstance(x, torch.Tensor)]


def assert_near(found, expected):
    scale = max(x.abs().max().item() for x in expected)
    assert_close(found, expected, rtol=1e-4, atol=1e-5 * scale)


@long
@pytest.mark.parametrize("name", MODELS)
def test_outputs(name):
    model, draw = made(name)
    inputs = draw(2, 9)
    with torch.no_grad():
        assert_near(outputs(strict(model), inputs), outputs(model, inputs))


# PyTorch itself takes minutes over the symbolic sizes of Swin's windows.
@long
@pytest.mark.parametrize("name", [name for name in MODELS if name != "swin"])
def test_outputs_at_other_sizes(name):
    model, draw = made(name)
    compiled = strict(model, dynamic=True)
    for inputs in (draw(3, 11), draw(5, 18))[: 1 if name in ("lstm", "gru") else 2]:
        with torch.no_grad():
            assert_near(outputs(compiled, inputs), outputs(model, inputs))


@pytest.mark.parametrize("name", MODELS if LONG else ["llama"])
def test_gradients(name):
    model, draw = made(name)
    inputs = draw(2, 9)
    cotangent = torch.randn(outputs(model, inputs)[0].shape)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    found, expected = (
        torch.autograd.grad(outputs(run, inputs)[0], trained, cotangent, materialize_grads=True)
        for run in (strict(model), model)
    )
    assert_near(found, expected)
