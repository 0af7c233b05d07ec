"""A language model as a classifier: the logit of a class is the log-probability of its label as the answer."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, override

import torch
from torch import Tensor, nn

from hexp.models.backends.batch import Batch
from hexp.models.backends.cpu_fast_path import linear
from hexp.models.backends.torch_backend import (
    HALF_WEIGHTS_PATH,
    ONEDNN_PATH,
    ForwardFactory,
    ForwardFunction,
    TorchBackend,
)
from hexp.models.encodings.base import TOKEN_IDS, TokenRow

if TYPE_CHECKING:
    from transformers import Cache, PreTrainedModel
    from transformers.modeling_outputs import BaseModelOutput, CausalLMOutputWithPast

SHARED_PATH = "shared pass"
_TYPICAL_BATCH_ROWS = 24
"""The shared pass does not compute the prefix, so a CPU batch holds this many copies of it beyond the usual limit."""


def _sum_log_probabilities(logits: Tensor, token_ids: Sequence[int]) -> Tensor:
    """Return the log-probability of `token_ids` in each row, from logits of shape (rows, tokens, vocabulary)."""
    return logits.float().log_softmax(-1)[:, range(len(token_ids)), token_ids].sum(1)


class LanguageModelBackend(TorchBackend):
    """A causal or encoder-decoder language model, whose rows are filled prompts.

    Args:
        module: The language model.
        answers: The token ids of each label.
        prefix_ids: The token ids with which every prompt starts.
    """

    supports_mixed_lengths = False
    padding_id = 0

    def __init__(self, module: PreTrainedModel, answers: Sequence[list[int]], prefix_ids: list[int]) -> None:
        super().__init__(module, "single-label")
        self.answers = answers
        self.prefix_ids = prefix_ids
        self.max_cpu_batch_tokens += _TYPICAL_BATCH_ROWS * len(prefix_ids)

    @property
    @override
    def embedding(self) -> None:
        return None

    @property
    @override
    def head(self) -> nn.Linear:
        return self.module.get_output_embeddings()

    def _repeat_ids(self, token_ids: Sequence[int], row_count: int) -> Tensor:
        return torch.tensor([token_ids], dtype=torch.long, device=self.device).repeat(row_count, 1)

    @override
    def compute_logits(self, batch: Batch) -> Tensor:
        """Run one whole forward pass for each label."""
        if self.module.config.is_encoder_decoder:
            return self._decode_answers(len(batch.ids), input_ids=batch.ids)
        scores = []
        for answer in self.answers:
            ids = torch.cat([batch.ids, self._repeat_ids(answer[:-1], len(batch.ids))], dim=1)
            logits = self.module(input_ids=ids, attention_mask=torch.ones_like(ids)).logits
            scores.append(_sum_log_probabilities(logits[:, -len(answer) :], answer))
        return torch.stack(scores, dim=1)

    def compute_label_probability(self, row: TokenRow) -> float:
        """Return the probability that the answer to the prompt `row` is any label, before the normalization."""
        with self.evaluation_mode(), torch.inference_mode():
            return self.run_batch([row]).exp().sum().item()

    def _decode_answers(self, row_count: int, **encoder_arguments: Tensor | BaseModelOutput) -> Tensor:
        """Score each label with an encoder-decoder, given its `input_ids` or its `encoder_outputs`."""
        scores = []
        for answer in self.answers:
            outputs = self.module(**encoder_arguments, labels=self._repeat_ids(answer, row_count), use_cache=False)
            scores.append(_sum_log_probabilities(outputs.logits, answer))
        return torch.stack(scores, dim=1)

    @override
    def list_copied_weights(self) -> list[Tensor]:
        """Return every weight, since the prefix's cache depends on them all."""
        return list(self.module.parameters())

    @override
    def list_fast_paths(self) -> dict[str, ForwardFactory]:
        plain_paths = super().list_fast_paths()

        def create_shared_forward() -> ForwardFunction:
            backend = self.copy_with_half_weights() if HALF_WEIGHTS_PATH in plain_paths else self
            forward: ForwardFunction = backend._score_with_shared_encoder
            if not self.module.config.is_encoder_decoder:
                forward = partial(backend._score_with_shared_cache, backend._compute_prefix_cache())
            return linear.wrap_with_onednn(forward) if ONEDNN_PATH in plain_paths else forward

        return {SHARED_PATH: create_shared_forward, **plain_paths}

    def _score_with_shared_encoder(self, rows: Sequence[TokenRow]) -> Tensor:
        with self.autocast():
            encoder_outputs = self.module.get_encoder()(input_ids=self.collate(rows).ids)
            return self._decode_answers(len(rows), encoder_outputs=encoder_outputs)

    def _run_with_cache(self, ids: Tensor, cache: Cache | None, logit_count: int = 1) -> CausalLMOutputWithPast:
        """Run `ids` after the tokens in `cache`, which is updated in place, and keep the last `logit_count` logits."""
        with self.autocast():
            return self.module(input_ids=ids, cache=cache, use_cache=True, logits_to_keep=logit_count)

    def _compute_prefix_cache(self) -> Cache | None:
        return self._run_with_cache(self._repeat_ids(self.prefix_ids, 1), None).cache if self.prefix_ids else None

    def _score_with_shared_cache(self, prefix_cache: Cache | None, rows: Sequence[TokenRow]) -> Tensor:
        """Compute only the tokens after the prefix, once for all labels."""
        ids = self.collate(rows).ids
        prefix_length = len(self.prefix_ids)
        cache = None
        has_prefix = all(row[TOKEN_IDS, :prefix_length].tolist() == self.prefix_ids for row in rows)
        if prefix_cache is not None and has_prefix and prefix_length < ids.shape[1]:
            ids = ids[:, prefix_length:]
            cache = copy.deepcopy(prefix_cache)
            cache.batch_repeat_interleave(len(rows))
        prompt_outputs = self._run_with_cache(ids, cache)
        scores = []
        for answer in self.answers:
            score = _sum_log_probabilities(prompt_outputs.logits[:, -1:], answer[:1])
            if len(answer) > 1:
                # The cache is copied, since one with a sliding window cannot be rolled back.
                answer_ids = self._repeat_ids(answer[:-1], len(rows))
                outputs = self._run_with_cache(answer_ids, copy.deepcopy(prompt_outputs.cache), len(answer) - 1)
                score += _sum_log_probabilities(outputs.logits, answer[1:])
            scores.append(score)
        return torch.stack(scores, dim=1)
