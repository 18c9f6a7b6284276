"""Turns lines of JSON into tokens, and marks those that count in the loss."""

import bisect
import dataclasses
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from models.llama.config_file import read_json

from training import chat_template, text
from training.chat_template import Messages

_ROLES = ("system", "user", "assistant", "tool")


@dataclasses.dataclass(frozen=True)
class Example:
    tokens: list[int]
    loss_mask: list[bool]

    @property
    def prompt(self) -> list[int]:
        """Up to the first reply, or the first half of a text."""
        first = self.loss_mask.index(True)
        return self.tokens[: first if first > 1 else max(len(self.tokens) // 2, 1)]


def _with_llama_2_spaces(described: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Llama 2's file puts a space mark after every special token. `transformers` does not."""
    steps = (described.get("normalizer") or {}).get("normalizers", [])
    if {"type": "Prepend", "prepend": "▁"} not in steps:
        return described
    scheme = "always" if settings.get("legacy") else "first"
    if settings.get("add_prefix_space") is False:
        scheme = "never"
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    return described | {"normalizer": None, "pre_tokenizer": spaces}


def _with_added_tokens(described: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """The settings may add tokens, or change their options, and `transformers` follows them."""
    numbered = settings.get("added_tokens_decoder") or {}
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    special = [
        *_named_tokens(settings).values(),
        *(extra.values() if isinstance(extra, dict) else extra),
    ]
    added = {token["content"]: token for token in described.get("added_tokens", [])}
    vocabulary = described["model"]["vocab"]
    if isinstance(vocabulary, list):  # A unigram model lists its pieces with their scores.
        vocabulary = {piece: i for i, (piece, _) in enumerate(vocabulary)}
    ids = vocabulary | {content: token["id"] for content, token in added.items()}
    defaults = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)

    def add(token: dict[str, Any], is_special: bool) -> None:
        content = token["content"]
        ids.setdefault(content, len(ids))
        options = defaults | {"special": is_special}
        added[content] = {name: token.get(name, x) for name, x in options.items()}
        added[content] |= {"id": ids[content], "content": content}

    for number in sorted(numbered, key=int):
        add(numbered[number], is_special=False)
    for token in ({"content": x} if isinstance(x, str) else x for x in special):
        if token["content"] not in added:
            add(token, is_special=True)
    return described | {"added_tokens": sorted(added.values(), key=lambda token: token["id"])}


def _named_tokens(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        name: token
        for name, token in settings.items()
        if name.endswith("_token") and token and isinstance(token, str | dict)
    }


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict) or message.get("role") not in _ROLES:
        return False
    content = message.get("content")
    return isinstance(content, str) or (content is None and bool(message.get("tool_calls")))


class Tokenizer:
    """A checkpoint's own tokens and chat template."""

    def __init__(self, folder: Path) -> None:
        uncut = {"padding": None, "truncation": None}
        settings = read_json(folder / "special_tokens_map.json", optional=True)
        settings |= read_json(folder / "tokenizer_config.json", optional=True)
        try:
            described = json.loads((folder / "tokenizer.json").read_bytes()) | uncut
            described = _with_added_tokens(_with_llama_2_spaces(described, settings), settings)
            built = tokenizers.Tokenizer.from_str(json.dumps(described))
        except Exception as error:  # The library raises nothing more specific.
            raise ValueError(f"cannot read {folder / 'tokenizer.json'}: {error}") from None
        # Version 1 of the library encodes only once it is compiled.
        self._tokenizer: Any = getattr(built, "compile", lambda: built)()
        self._special = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in _named_tokens(settings).items()
        }
        self._end = [None, *self._tokens(self._special.get("eos_token", ""))][-1]
        ends = read_json(folder / "generation_config.json", optional=True).get("eos_token_id")
        ends = [*(ends if isinstance(ends, list) else [ends]), self._end]
        self.stop_tokens: set[int] = {token for token in ends if token is not None}

        template = settings.get("chat_template")
        if (folder / "chat_template.jinja").exists():
            template = text.decode(folder / "chat_template.jinja")
        elif isinstance(template, list):
            template = next((t["template"] for t in template if t["name"] == "default"), None)
        self.template: str | None = template

    def decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True)

    def prompt(self, string: str) -> list[int]:
        if self.template:
            string = self._render([{"role": "user", "content": string}], True)
        return self._tokens(string, add_special_tokens=not self.template)

    def encode(self, record: Any) -> Example:
        forms = ["text"], ["messages"], ["completion", "prompt"]
        found = [form for form in forms if isinstance(record, dict) and record.keys() >= {*form}]
        if len(found) != 1:
            raise ValueError(
                'expected an object with either "text" or "messages", or "prompt" and "completion"'
            )
        if "messages" in record:
            return self._encode_chat(record["messages"], record.get("tools"))
        if "text" not in record:
            return self._encode_completion(
                record["prompt"], record["completion"], record.get("tools")
            )
        if not isinstance(record["text"], str) or not record["text"].strip():
            raise ValueError('"text" must be a string with something in it')
        tokens = self._with_end(record["text"])
        return Example(tokens, [i > 0 for i in range(len(tokens))])

    def _with_end(self, string: str) -> list[int]:
        tokens = self._tokens(string, add_special_tokens=True)
        return tokens if self._end is None or tokens[-1] == self._end else [*tokens, self._end]

    def _encode_completion(self, prompt: Any, completion: Any, tools: Any) -> Example:
        """As in TRL, these are two strings with no template, or two lists of messages."""
        if isinstance(prompt, list) and isinstance(completion, list):
            return self._encode_chat(prompt + completion, tools, first_learned=len(prompt))
        if not (isinstance(prompt, str) and isinstance(completion, str) and completion.strip()):
            raise ValueError(
                '"prompt" and "completion" must be two strings, or two lists of messages'
            )
        tokens = self._with_end(prompt + completion)
        start = _common_length(self._tokens(prompt, add_special_tokens=True), tokens)
        return Example(tokens, [i >= max(start, 1) for i in range(len(tokens))])

    def _encode_chat(self, messages: Any, tools: Any, first_learned: int = 0) -> Example:
        if not isinstance(messages, list) or not all(map(_is_message, messages)):
            raise ValueError(
                f'each of "messages" needs a "content" string and a "role" of {_ROLES}'
            )
        replies = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        replies = [i for i in replies if i >= first_learned]
        if not replies or replies[0] == 0:
            raise ValueError('"messages" must have a prompt, and then a reply from the "assistant"')
        render = functools.partial(self._render, tools=tools)
        whole = render(messages)
        tokens = self._tokens(whole)

        is_reply = np.zeros(len(tokens), bool)
        for i in replies:
            before, through = render(messages[:i], True), render(messages[: i + 1])
            # A prompt for sampling may open a thought, which the whole chat does not have.
            keeps_history = whole.startswith(before) or whole.startswith(render(messages[:i]))
            if not (keeps_history and whole.startswith(through)):
                raise ValueError(
                    "the chat template rewrites earlier turns, which hides the replies"
                )
            start, end = (_common_length(self._tokens(x), tokens) for x in (before, through))
            is_reply[start:end] = True
        return Example(tokens, is_reply.tolist())

    def _tokens(self, string: str, add_special_tokens: bool = False) -> list[int]:
        string.encode()  # Names a lone surrogate, which JSON allows.
        return list(
            map(int, self._tokenizer.encode(string, add_special_tokens=add_special_tokens).ids)
        )

    def _render(
        self, messages: Messages, add_generation_prompt: bool = False, tools: Any = None
    ) -> str:
        if not self.template:
            raise ValueError('this model has no chat template, so it needs lines of "text"')
        variables = {"add_generation_prompt": add_generation_prompt, "tools": tools}
        return chat_template.render(self.template, messages, **variables, **self._special)


def _common_length(first: list[int], second: list[int]) -> int:
    same = [a == b for a, b in zip(first, second, strict=False)]
    return [*same, False].index(False)


def read(path: Path, encoding: str | None, tokenizer: Tokenizer, length: int) -> list[Example]:
    examples = []
    for number, line in enumerate(text.decode(path, encoding).split("\n"), 1):
        try:
            if line.strip():
                examples.append(tokenizer.encode(json.loads(line)))
                if not any(examples[-1].loss_mask[1 : length + 1]):
                    raise ValueError(f"nothing to learn in its first {length} tokens; see --length")
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{path}, line {number}: not JSON at column {error.colno}: {error.msg}. "
                "Each line must hold one whole object"
            ) from None
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    if len(examples) < 2:
        raise ValueError(f"{path} needs 2 or more lines, since some are held out")
    return examples


def default(tokenizer: Tokenizer) -> Iterator[Example]:
    """Generated shop orders, each to be answered with a JSON record in a fixed form."""
    counts = ["two", "three", "four", "five", "six", "seven", "eight", "nine"]
    things = ["lamp", "chair", "kettle", "pencil", "blanket", "ladder", "mirror", "basket", "clock"]
    cities = ["Lisbon", "Osaka", "Nairobi", "Quito", "Oslo", "Perth", "Denver", "Cairo", "Hanoi"]
    forms = [
        "Please send {0} {1}s to {2}.",
        "Our office in {2} needs {0} more {1}s.",
        "Could I get {0} {1}s? I live in {2}.",
        "We ran out of {1}s in {2}, so ship {0}.",
    ]
    sizes = [len(choices) for choices in (counts, things, cities, forms)]
    picks = np.random.default_rng(0).permutation(np.prod(sizes))[:200]
    for count, thing, city, form in zip(*np.unravel_index(picks, sizes), strict=True):
        order = forms[form].format(counts[count], things[thing], cities[city])
        record = json.dumps({"item": things[thing], "count": int(count) + 2, "to": cities[city]})
        chat = [{"role": "user", "content": order}, {"role": "assistant", "content": record}]
        yield tokenizer.encode(
            {"messages": chat} if tokenizer.template else {"text": f"{order}\n{record}"}
        )


def pack(examples: list[Example], length: int) -> np.ndarray:
    """`[examples, 2, steps]`: the inputs, and labels that are -100 where there is no loss."""
    steps = min(max(len(example.tokens) - 1 for example in examples), length)
    packed = np.full((len(examples), 2, steps), [[0], [-100]], np.int32)
    for row, example in zip(packed, examples, strict=True):
        labels = np.where(example.loss_mask, example.tokens, -100)[1 : steps + 1]
        row[:, : len(labels)] = example.tokens[: len(labels)], labels
    return packed


def fill_rows(examples: np.ndarray) -> np.ndarray:
    """Puts several of `pack`'s rows into each of `[rows, 3, steps]`. The third has segment ids.

    From the longest to the shortest, each example goes to the fullest row that has room for it.
    """
    steps = examples.shape[2]
    lengths = steps - np.argmax(examples[:, 1, ::-1] != -100, 1)  # Later tokens teach nothing.
    rows: list[np.ndarray] = []
    rooms: list[tuple[int, int]] = []  # The free steps and the index of each row, in order.
    for i in np.argsort(-lengths, stable=True):
        length = lengths[i]
        if (best := bisect.bisect_left(rooms, (length, 0))) == len(rooms):
            rooms.append((steps, len(rows)))
            rows.append(np.full((3, steps), [[0], [-100], [0]], np.int32))
        room, index = rooms.pop(best)
        free = rows[index][:, steps - room :]
        free[:2, :length] = examples[i, :, :length]
        free[2, length:] += 1
        bisect.insort(rooms, (room - length, index))
    return np.stack(rows)
