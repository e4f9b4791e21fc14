"""A conversation, in the words of the model's own chat template."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from opweave.frontends.gguf.file import ModelError
from opweave.frontends.gguf.model import Model
from opweave.frontends.gguf.sampling import GREEDY, Sampling
from opweave.frontends.gguf.template import renderer


def _with_texts(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {_with_texts(change, key): _with_texts(change, x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [_with_texts(change, x) for x in value]
    return change(value) if isinstance(value, str) else value


class Chat:
    """`messages` holds the turns so far, as dicts of a `"role"` and a `"content"`.

    The model keeps its KV cache between turns, so a reply runs only the tokens that are new.
    """

    def __init__(self, model: Model, system: str | None = None) -> None:
        if not model.chat_template and model.chat_templates:
            raise ModelError(
                f"the model has no default chat template, only {sorted(model.chat_templates)}: "
                "set chat_template to one of its chat_templates, or continue a raw text"
            )
        if not model.chat_template:
            raise ModelError("the model has no chat template, so it can only continue a text")
        self.model = model
        self.messages = [] if system is None else [{"role": "system", "content": system}]

    def _prompts(self, *texts: str) -> Iterator[str]:
        tokenizer = self.model.tokenizer
        names = {f"{name}_token": tokenizer.spelling(x) for name, x in tokenizer.named.items()}
        render = renderer(self.model.chat_template, **names)
        earlier = [{key: x for key, x in turn.items() if x is not None} for turn in self.messages]
        for text in texts:
            turns = [*earlier, {"role": "user", "content": text}]
            prompt = render(marked := _with_texts(tokenizer.literal, turns))
            if marked != turns and tokenizer.unmarked(prompt) != render(turns):
                raise ModelError(
                    "a message spells a control token, which cannot stay text "
                    "because the model's chat template acts on it"
                )
            yield prompt

    def prompt(self, text: str) -> str:
        """What the model is given if the user says `text` next. No message can end its own turn."""
        return next(self._prompts(text))

    def reply(
        self,
        text: str,
        max_tokens: int | None = None,
        sampling: Sampling = GREEDY,
        stop: str | Sequence[str] = (),
    ) -> Iterator[str]:
        """The answer to `text`, piece by piece. `messages` gets as much of it as is read."""
        prompt, for_another_text = self._prompts(text, f"another {text} text")
        if prompt == for_another_text:
            raise ModelError("the model's chat template leaves the message out of the prompt")
        pieces = self.model.generate(prompt, max_tokens, sampling, stop)
        answer = {"role": "assistant", "content": ""}
        self.messages += [{"role": "user", "content": text}, answer]

        def recorded() -> Iterator[str]:
            for piece in pieces:
                answer["content"] += piece
                yield piece

        return recorded()
