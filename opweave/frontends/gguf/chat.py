"""A conversation, in the words of the model's own chat template."""

import datetime
import json
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import jinja2.sandbox

from opweave.frontends.gguf.file import ModelError
from opweave.frontends.gguf.model import Model
from opweave.frontends.gguf.sampling import GREEDY, Sampling


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _render(template: str, **values: Any) -> str:
    """With the options and helpers that templates have in `transformers`."""
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _to_json
    now = datetime.datetime.now()
    helpers = {"raise_exception": _refuse, "strftime_now": lambda form: now.strftime(form)}
    try:
        return sandbox.from_string(template).render(**helpers, **values)
    except Exception as error:  # A template is a program from the file, and can fail in any way.
        raise ModelError(f"the model's chat template failed: {error}") from None


class Chat:
    """`messages` holds the turns so far, as dicts of a `"role"` and a `"content"`.

    The model keeps its KV cache between turns, so a reply runs only the tokens that are new.
    """

    def __init__(self, model: Model, system: str | None = None) -> None:
        if not model.chat_template:
            raise ModelError("the model has no chat template, so it can only continue a text")
        self.model = model
        self.messages = [] if system is None else [{"role": "system", "content": system}]

    def prompt(self, text: str) -> str:
        """What the model is given if the user says `text` next. No message can end its own turn."""
        tokenizer, turns = self.model.tokenizer, [*self.messages, {"role": "user", "content": text}]
        return _render(
            self.model.chat_template,
            messages=[turn | {"content": tokenizer.literal(turn["content"])} for turn in turns],
            add_generation_prompt=True,
            bos_token=tokenizer.spelling(tokenizer.bos),
            eos_token=tokenizer.spelling(tokenizer.eos),
        )

    def reply(
        self,
        text: str,
        max_tokens: int | None = None,
        sampling: Sampling = GREEDY,
        stop: str | Sequence[str] = (),
    ) -> Iterator[str]:
        """The answer to `text`, piece by piece. `messages` gets as much of it as is read."""
        pieces = self.model.generate(self.prompt(text), max_tokens, sampling, stop)
        answer = {"role": "assistant", "content": ""}
        self.messages += [{"role": "user", "content": text}, answer]

        def recorded() -> Iterator[str]:
            for piece in pieces:
                answer["content"] += piece
                yield piece

        return recorded()
