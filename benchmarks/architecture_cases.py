"""The models of architectures.py. Each has its family's usual widths, and few layers."""

import torch
import transformers
from torch import nn

CASES = {}
TEXT = {"vocab_size": 8000, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
WIDTHS = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6}
ENCODER = WIDTHS | {"num_hidden_layers": 2}
DECODER = ENCODER | TEXT | {"num_key_value_heads": 2, "use_cache": False}
SEQ2SEQ = TEXT | {"d_model": 384, "decoder_start_token_id": 1, "use_cache": False}
SEQ2SEQ |= {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 6), ("ffn_dim", 1536))
}


def tokens(batch=4, length=80):
    lengths = torch.linspace(length, length // 2, batch)[:, None]
    mask = (torch.arange(length) < lengths).long()
    return {"input_ids": torch.randint(3, 8000, (batch, length)), "attention_mask": mask}


def answer(batch=4):
    return {"decoder_input_ids": torch.randint(3, 8000, (batch, 24))}


def images(name="pixel_values", side=224):
    return {name: torch.randn(2, 3, side, side)}


def from_transformers(name, inputs, **settings):
    def build():
        config = transformers.AutoConfig.for_model(name, **settings)
        for key, value in config.to_dict().items():
            if isinstance(value, float) and any(x in key for x in ("drop", "mask_time_prob")):
                setattr(config, key, 0.0)  # Each backend would draw its own numbers.
        return transformers.AutoModel.from_config(config), inputs()

    CASES[name] = build


def from_timm(name, **settings):
    def build():
        import timm

        return timm.create_model(name, **settings), images("x")

    CASES[name] = build


def case(build):
    CASES[build.__name__] = build


from_transformers("gpt2", tokens, **DECODER)
from_transformers("bloom", tokens, **DECODER)
from_transformers("gemma2", tokens, **DECODER, head_dim=64, sliding_window=32)
from_transformers("mixtral", tokens, **DECODER | {"intermediate_size": 512})
from_transformers(
    "deberta-v2", tokens, **ENCODER, **TEXT, relative_attention=True, pos_att_type=["p2c", "c2p"]
)
from_transformers(
    "modernbert", tokens, **ENCODER, **TEXT, local_attention=32, cls_token_id=1, sep_token_id=2
)
from_transformers(
    "t5", lambda: tokens() | answer(), **SEQ2SEQ, d_ff=1536, num_layers=1, num_heads=6
)
from_transformers(
    "whisper",
    lambda: {"input_features": torch.randn(1, 80, 1000)} | answer(1),
    **SEQ2SEQ,
    max_source_positions=500,
)
from_transformers("wav2vec2", lambda: {"input_values": torch.randn(1, 16000)}, **ENCODER)
from_transformers("vit", images, **ENCODER)
from_transformers("swin", images, depths=[2, 2], num_heads=[3, 6])
from_transformers("convnext", images, depths=[1, 1, 2, 1])
from_transformers("segformer", images, depths=[1, 1, 1, 1])
from_timm("efficientnet_b0")
from_timm("mobilenetv3_small_100")
from_timm("regnety_002")
from_timm("resnext26ts")
from_timm("densenet121", block_config=(2, 3, 3, 2))
from_timm("vgg11", features_only=True, out_indices=[4])
from_timm("mixer_s32_224", num_classes=0)  # Its classifier starts as zeros.
from_timm("poolformer_s12")
from_timm("mobilevit_xxs")


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layers = kind(128, 256, 2, batch_first=True)

    def forward(self, x):
        return self.layers(x)[0]


@case
def lstm():
    return Recurrent(nn.LSTM), {"x": torch.randn(16, 60, 128)}


@case
def gru():
    return Recurrent(nn.GRU), {"x": torch.randn(16, 60, 128)}


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.down, self.last = (
            nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.GroupNorm(8, b), nn.SiLU())
            for a, b in ((3, 64), (64, 128), (128, 64))
        )
        self.pool, self.up = nn.MaxPool2d(2), nn.ConvTranspose2d(128, 64, 2, 2)

    def forward(self, x):
        skip = self.first(x)
        return self.last(torch.cat([skip, self.up(self.down(self.pool(skip)))], 1))


@case
def unet():
    return UNet(), images("x", 96)


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(20000, 64, mode="sum") for _ in range(4))
        self.top = nn.Sequential(nn.Linear(272, 512), nn.ReLU(), nn.Linear(512, 1))

    def forward(self, index, offsets):
        bags = torch.stack([table(index[i], offsets) for i, table in enumerate(self.tables)], 1)
        return self.top(torch.cat([bags.flatten(1), (bags @ bags.mT).flatten(1)], 1))


@case
def recommender():
    index, offsets = torch.randint(20000, (4, 5120)), torch.arange(0, 5120, 10)
    return Recommender(), {"index": index, "offsets": offsets}


def bert(dropout=0.0):
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    return transformers.BertModel(transformers.BertConfig(**ENCODER, **TEXT, **rates))


@case
def bert_dropout():
    return bert(0.1), tokens()


@case
def bert_autocast():
    return bert(), tokens()


@case
def bert_lora():
    import peft

    config = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(bert(), config), tokens()


@case
def bert_compiled_step():
    return bert(), tokens()
