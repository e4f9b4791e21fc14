"""Llama and Qwen2 models from GGUF files. It needs the `gguf` extra."""

from opweave.frontends.gguf.chat import Chat
from opweave.frontends.gguf.file import ModelError
from opweave.frontends.gguf.model import Model
from opweave.frontends.gguf.sampling import Sampling
from opweave.frontends.gguf.tokenizer import Tokenizer
from opweave.frontends.gguf.transformer import Transformer

__all__ = ["Chat", "Model", "ModelError", "Sampling", "Tokenizer", "Transformer"]
