"""The loader for a prompted language model, causal or encoder-decoder."""

import copy
import re
from bisect import bisect_right
from collections.abc import Sequence
from datetime import date
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, cast, override

import numpy as np

from hexp.errors import InputError, warn_user
from hexp.models.classifier import Classifier
from hexp.models.encodings.base import TOKEN_IDS, Encoding, TokenRow
from hexp.models.encodings.strings import EncodedString
from hexp.models.loaders.options import TORCH_OPTIONS, LoadOptions
from hexp.models.loaders.transformers import apply_torch_options, get_module_and_tokenizer
from hexp.models.loaders.verification import TEXT_PROBES, filter_encodable, wrap_probe_errors
from hexp.text import Document, Text, find_word_spans, get_segments, join_segments

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_TEXT_PLACEHOLDER = "\ue000"
"""A private-use character, which marks the text's position while a chat template is rendered."""
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_CHAT_DATE = date(2025, 1, 1)
"""For a chat template that states the date. With today's, the model would be another one each day."""
_MIN_LABEL_PROBABILITY = 1e-3
_PREFIX_PROBES = (TEXT_PROBES[1], "", "\n", "zz", "7")
"""Texts that begin with different tokens. The tokens that their prompts share are the prompt's fixed prefix."""
_MIN_REMAINING_FRACTION = 1e-6
"""Float32 log-probabilities cannot resolve a smaller part of a label's probability."""


class PromptEncoding(Encoding):
    """A text inside a prompt. Only the text is masked, and past the limit it loses whole words from its end.

    Args:
        tokenizer: The language model's tokenizer.
        pieces: The prompt, split at the position of each text.
        is_causal: Whether the answer continues the prompt, so that no end token may follow it.
        is_chat: Whether a chat template rendered the prompt, and so has added every special token.
        labels: The class names, which are the possible answers.

    Attributes:
        answers: The token ids of each label.
        max_tokens: The maximum length of a filled prompt.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        pieces: Sequence[str],
        *,
        is_causal: bool,
        is_chat: bool,
        labels: Sequence[str],
    ) -> None:
        self.tokenizer = tokenizer
        self.pieces = pieces
        self.max_tokens = 0
        prompt = TEXT_PROBES[1].join(pieces)
        self._leading_ids, self._trailing_ids = ([], []) if is_chat else _find_missing_special_ids(tokenizer, prompt)
        if is_causal:
            self._trailing_ids = []
            self.answers = [_tokenize_continuation(tokenizer, prompt, label) for label in labels]
        else:
            self.answers = [tokenizer(text_target=label)["input_ids"] for label in labels]
        has_unknown_token = any(tokenizer.unk_token_id in answer for answer in self.answers if is_causal)
        if has_unknown_token or len({tuple(answer) for answer in self.answers if answer}) < len(labels):
            raise InputError(f"This tokenizer cannot represent labels={list(labels)} distinctly. Use other words.")

    @property
    @override
    def settings(self) -> dict[str, object]:
        return {"max_tokens": self.max_tokens}

    def tokenize(self, text: Text) -> TokenRow:
        """Return the row of the prompt that contains `text`, without truncation."""
        tokens = self.tokenizer(_fill_template(self.pieces, text), add_special_tokens=False, verbose=False)
        token_ids = [*self._leading_ids, *tokens["input_ids"], *self._trailing_ids]
        zeros = [0] * len(token_ids)
        return np.array([token_ids, zeros, zeros], dtype=np.int32)

    @override
    def is_truncated(self, text: Text) -> bool:
        return self.tokenize(text).shape[1] > self.max_tokens

    def _truncate(self, text: Text) -> Text:
        if not self.is_truncated(text):
            return text
        if isinstance(text, str):
            word_ends = [end for _, end in find_word_spans(text)]
            word_count = bisect_right(word_ends, False, key=lambda end: self.is_truncated(text[:end]))
            if word_count:
                return text[: word_ends[word_count - 1]]
        raise InputError(
            f"This model reads {self.max_tokens:,} tokens, and this input cannot be cut to fit. Shorten it."
        )

    @override
    def encode(self, document: Document) -> EncodedString:
        return EncodedString(document, self._truncate(document.text), self.tokenize)

    @override
    def build_rows(self, text: Text) -> list[TokenRow]:
        return [self.tokenize(self._truncate(text))]

    @override
    def reduce(self, outputs: np.ndarray) -> np.ndarray:
        """Count each answer once: the probability of the tokens of ``1`` includes that of the label ``10``."""
        inclusive = outputs[:, 0]
        exclusive = inclusive.copy()
        has_extension = False
        for index in sorted(range(len(self.answers)), key=lambda index: -len(self.answers[index])):
            answer = self.answers[index]
            is_extension = [other != answer and other[: len(answer)] == answer for other in self.answers]
            remaining = inclusive[:, index] - exclusive[:, is_extension].sum(axis=1)
            exclusive[:, index] = np.maximum(remaining, _MIN_REMAINING_FRACTION * inclusive[:, index])
            has_extension |= any(is_extension)
        return exclusive / exclusive.sum(axis=1, keepdims=True) if has_extension else inclusive


def load_prompted_model(options: LoadOptions) -> Classifier:
    """Load a language model whose score for a class is the probability of its label as the answer to a prompt."""
    from hexp.models.backends.language_model import LanguageModelBackend

    options.check_applicable("a prompted model", *TORCH_OPTIONS, "tokenizer", "task", "labels", "template")
    labels = options.resolve_labels() or []
    template = options.template or ""
    if len(labels) < 2 or template.count("{}") not in (1, 2):
        raise InputError(
            "task='prompt' requires two `labels` or more, and a `template` with {} for the text, such as "
            f"'Review: {{}}\\nTone:'. Got labels={labels} and template={template!r}."
        )
    module, tokenizer = get_module_and_tokenizer(options)
    if not (hasattr(module, "can_generate") and module.can_generate()):
        raise InputError(f"task='prompt' requires a language model, got a {type(module).__name__}.")
    config = module.config
    name = config.name_or_path or type(module).__name__
    is_causal = not config.is_encoder_decoder
    tokenizer = copy.deepcopy(tokenizer)
    with wrap_probe_errors(name, "Pass a `template` that is already in the model's chat format."):
        prompt, is_chat = _apply_chat_template(tokenizer, template.replace("{}", _TEXT_PLACEHOLDER))
    pieces = (prompt.rstrip(" ") if is_causal else prompt).split(_TEXT_PLACEHOLDER)
    encoding = PromptEncoding(tokenizer, pieces, is_causal=is_causal, is_chat=is_chat, labels=labels)

    limits = (getattr(config.get_text_config(), "max_position_embeddings", None), tokenizer.model_max_length)
    answer_input_length = max(map(len, encoding.answers)) - 1 if is_causal else 0
    encoding.max_tokens = min(filter(None, limits)) - answer_input_length

    def to_input(text: str) -> Text:
        return join_segments([text] * template.count("{}"))

    prefix_ids = _find_common_prefix([encoding.tokenize(to_input(text)) for text in _PREFIX_PROBES])
    backend = LanguageModelBackend(module, encoding.answers, prefix_ids if is_causal else [])
    model = Classifier(encoding, backend, name, labels, "single-label")
    probes = filter_encodable(model, list(map(to_input, TEXT_PROBES)))
    backend.probe_rows = [row for probe in probes for row in encoding.build_rows(probe)]
    model = apply_torch_options(model, options)
    with wrap_probe_errors(name):
        model.compute_outputs(probes[:1])
        label_probability = cast("LanguageModelBackend", model.backend).compute_label_probability(backend.probe_rows[0])
    if label_probability < _MIN_LABEL_PROBABILITY:
        warn_user(
            f"{name} hardly ever answers this `template` with one of {labels}: on a test text their total probability "
            f"is {label_probability:.1g}. The scores are normalized over the labels, and may mean little. Ask for one "
            "of them in the template, and spell them as the model would, such as with a capital letter."
        )
    return model


def _fill_template(pieces: Sequence[str], text: Text) -> str:
    segments = get_segments(text)
    if len(segments) != len(pieces) - 1:
        expected = "single texts" if len(pieces) == 2 else "pairs"
        raise InputError(f"`template` has {len(pieces) - 1} {{}}, so the model reads {expected}.")
    return "".join(piece + segment for piece, segment in zip(pieces, (*segments, "")))


def _apply_chat_template(tokenizer: PreTrainedTokenizerBase, prompt: str) -> tuple[str, bool]:
    """Make `prompt` the user's message in the chat template, unless it is in the model's format already.

    Returns:
        The prompt, and whether the chat template produced it, here or in the caller's code.
    """
    if not tokenizer.chat_template:
        return prompt, False

    chat_template = _DATE_CALL.sub(lambda call: repr(_CHAT_DATE.strftime(call[2])), tokenizer.get_chat_template())

    def render(content: str) -> str:
        messages = [{"role": "user", "content": content}]
        return tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, chat_template=chat_template
        )

    added_tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    has_special_token = any(token in prompt for token in [*tokenizer.all_special_tokens, *added_tokens])
    try:
        before, after = render(_TEXT_PLACEHOLDER).split(_TEXT_PLACEHOLDER)
    except Exception:
        if has_special_token:
            return prompt, False
        raise
    if (before + after).strip() and prompt.startswith(before) and prompt.rstrip().endswith(after.rstrip()):
        return prompt, True
    return (prompt, False) if has_special_token else (render(prompt), True)


def _find_missing_special_ids(tokenizer: PreTrainedTokenizerBase, prompt: str) -> tuple[list[int], list[int]]:
    """Return the ids that the tokenizer adds before and after a text, except those that `prompt` has already."""
    prompt_ids = tokenizer(prompt, add_special_tokens=False, verbose=False)["input_ids"]
    all_ids = tokenizer(prompt, verbose=False)["input_ids"]
    start = next(index for index in range(len(all_ids)) if all_ids[index : index + len(prompt_ids)] == prompt_ids)
    leading_ids = all_ids[:start]
    trailing_ids = all_ids[start + len(prompt_ids) :]
    return (
        [] if prompt_ids[: len(leading_ids)] == leading_ids else leading_ids,
        [] if prompt_ids[len(prompt_ids) - len(trailing_ids) :] == trailing_ids else trailing_ids,
    )


def _tokenize_continuation(tokenizer: PreTrainedTokenizerBase, prompt: str, label: str) -> list[int]:
    """Return the ids of `label` as it follows `prompt`: after a space, unless the prompt ends in white space."""
    answer = label if prompt[-1].isspace() else f" {label}"
    tokenize = partial(tokenizer, add_special_tokens=False, verbose=False)
    prompt_ids, joint_ids, answer_ids = tokenize([prompt, prompt + answer, answer])["input_ids"]
    return joint_ids[len(prompt_ids) :] if joint_ids[: len(prompt_ids)] == prompt_ids else answer_ids


def _find_common_prefix(rows: Sequence[TokenRow]) -> list[int]:
    columns = zip(*(row[TOKEN_IDS].tolist() for row in rows))
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
