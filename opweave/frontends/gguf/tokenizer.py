"""The vocabulary in a GGUF file, as a byte-level or a SentencePiece BPE of `tokenizers`."""

import re
from collections.abc import Iterable, Iterator

import tokenizers
from gguf import TokenType
from tokenizers import decoders, normalizers, pre_tokenizers

from opweave.frontends.gguf.file import ModelError, ModelFile

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_BREAK = "\ufdd0"  # A noncharacter. It is dropped, but only after control tokens are looked for.

# How text is cut into words before merging, by the name that llama.cpp's converter gives the rule.
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3_NAMES = ("llama3", "llama-v3", "llama-bpe", "falcon3")
_WORDS = {
    "gpt-2": [_GPT2],
    **{name: [r"\p{N}", _GPT2] for name in ("smollm", "starcoder", "refact")},
    **{name: [_LLAMA3] for name in (*_LLAMA3_NAMES, "dbrx", "smaug-bpe")},
    **{name: [_LLAMA3.replace("{1,3}", "")] for name in ("qwen2", "deepseek-r1-qwen")},
}
# These end a reply even in files that do not say so.
_ENDINGS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>")


def _byte_level(file: ModelFile, numbers: dict[str, int], rule: str) -> tokenizers.Tokenizer:
    if rule not in _WORDS:
        raise file.error(f"its pre-tokenizer is {rule!r}; opweave has {', '.join(_WORDS)}")
    merges = [merge.partition(" ")[::2] for merge in file.items("tokenizer.ggml.merges", str)]
    for left, right in merges:
        if not (left in numbers and right in numbers and left + right in numbers):
            raise file.error(f"it merges {left!r} and {right!r}, but lacks a token for that")
    model = tokenizers.models.BPE(numbers, merges, ignore_merges=rule in _LLAMA3_NAMES)
    made = tokenizers.Tokenizer(model)
    made.normalizer = normalizers.Replace(_BREAK, "")
    splits = [pre_tokenizers.Split(tokenizers.Regex(words), "isolated") for words in _WORDS[rule]]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    made.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    made.decoder = decoders.ByteLevel()
    return made


def _sentencepiece(
    numbers: dict[str, int], scores: list[float], adds_space: bool
) -> tokenizers.Tokenizer:
    """SentencePiece joins the two pieces that make the token with the best score."""
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(numbers, key=lambda token: (-scores[numbers[token]], -len(token)))
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in numbers and token[cut:] in numbers
    ]
    unknown = "<unk>" if "<unk>" in numbers else None
    model = tokenizers.models.BPE(numbers, merges, unk_token=unknown, byte_fallback=True)
    made = tokenizers.Tokenizer(model)
    steps = [normalizers.Replace(_BREAK, ""), normalizers.Replace(" ", _SPACE)]
    made.normalizer = normalizers.Sequence([*steps, *[normalizers.Prepend(_SPACE)] * adds_space])
    made.decoder = decoders.Sequence([decoders.Replace(_SPACE, " "), decoders.ByteFallback()])
    return made


class Tokenizer:
    """`bos` and `eos` are token numbers or None, and `endings` the tokens that end a text."""

    def __init__(self, file: ModelFile) -> None:
        tokens = file.items("tokenizer.ggml.tokens", str)
        numbers, self.size = {token: i for i, token in enumerate(tokens)}, len(tokens)
        kind, rule = file.get("tokenizer.ggml.model", str), file.get("tokenizer.ggml.pre", str, "")
        self._adds_space = kind == "llama" and file.get(
            "tokenizer.ggml.add_space_prefix", bool, True
        )
        if kind == "gpt2":
            self._inner = _byte_level(file, numbers, rule)
        elif kind == "llama":
            scores = file.items("tokenizer.ggml.scores", float, self.size)
            self._inner = _sentencepiece(numbers, scores, self._adds_space)
        else:
            raise file.error(f"its tokenizer is {kind!r}; opweave has 'gpt2' and 'llama'")
        types = file.items("tokenizer.ggml.token_type", int, self.size)
        whole = {
            token: tokenizers.AddedToken(
                token, normalized=False, special=type_ != TokenType.USER_DEFINED
            )
            for token, type_ in zip(tokens, types, strict=True)
            if type_ in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
        }
        self._inner.add_tokens(list(whole.values()))
        self._controls = [token for token, added in whole.items() if added.special]

        def named(name: str, default: int = -1) -> int | None:
            number = file.get(f"tokenizer.ggml.{name}_token_id", int, default)
            return number if 0 <= number < self.size else None

        defaults = (1, 2) if kind == "llama" else (-1, -1)
        self.bos, self.eos = named("bos", defaults[0]), named("eos", defaults[1])
        endings = [self.eos, named("eot"), named("eom"), *map(numbers.get, _ENDINGS)]
        self.endings = frozenset(number for number in endings if number is not None)
        usually = kind == "llama" or rule in _LLAMA3_NAMES
        self._adds_bos = file.get("tokenizer.ggml.add_bos_token", bool, usually)

    def encode(self, text: str) -> list[int]:
        """The tokens of `text`, after one `bos` if the model wants it. Control tokens are read."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ModelError(f"the text is not valid Unicode at position {error.start}") from None
        tokens: list[int] = self._inner.encode(text).ids
        if self._adds_bos and self.bos is not None and tokens[:1] != [self.bos]:
            tokens.insert(0, self.bos)
        return tokens

    def literal(self, text: str) -> str:
        """`text`, marked so that `encode` finds no control token in it."""
        starts = "|".join(
            f"(?<={re.escape(t[0])})(?={re.escape(t[1:])})" for t in self._controls if t in text
        )
        return re.sub(starts, _BREAK, text) if starts else text

    def spelling(self, token: int | None) -> str:
        """A token as the vocabulary writes it."""
        return "" if token is None else self._inner.id_to_token(token) or ""

    def decode(self, tokens: Iterable[int]) -> str:
        """The text that `tokens` were encoded from, without its control tokens."""
        return "".join(self.stream(tokens)).removeprefix(" " * self._adds_space)

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """Text as its tokens come. A character may span several, and waits for its last."""
        pending: list[int] = []
        for token in tokens:
            pending.append(token)
            if not (text := self._inner.decode(pending)).endswith("\N{REPLACEMENT CHARACTER}"):
                pending.clear()
                yield text
        yield self._inner.decode(pending)
