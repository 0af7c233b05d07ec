"""Integrated gradients (Sundararajan, Taly and Yan 2017), computed by Captum."""

import numpy as np

from hexp.errors import InputError
from hexp.methods.attribution import Attribution
from hexp.models.encodings.tokens import EncodedTokens
from hexp.scoring import Scorer

# A backward pass stores every activation, so its batches are smaller than those of inference.
_MAX_CPU_BATCH_TOKENS = 1024
_GPU_BATCH_DIVISOR = 16


def explain_integrated_gradients(scorer: Scorer, rng: np.random.Generator, *, steps: int = 50) -> Attribution:
    """Integrate the gradient of the target's probability over the word embeddings.

    The baseline has a pad token for each token of a word. The attention mask, segment ids and positions do not change.

    Args:
        scorer: The text's scorer.
        rng: Unused.
        steps: The number of quadrature points on the path from the baseline to the text.

    Raises:
        InputError: The model is not a torch model with one accessible embedding lookup.
    """
    encoded = scorer.encoded
    backend = scorer.model.backend
    unsupported = InputError(
        "integrated-gradients needs a torch model that looks up the text's embeddings exactly once, in order and "
        f"without `windows`, and {scorer.model.name} does not. he-fast works on any classifier."
    )
    if not isinstance(encoded, EncodedTokens):
        raise unsupported

    import torch
    from captum.attr import LayerIntegratedGradients

    from hexp.models.backends.batch import Batch
    from hexp.models.backends.torch_backend import TorchBackend

    if not isinstance(backend, TorchBackend) or backend.embedding is None:
        raise unsupported
    target = scorer.target
    batch = backend.collate([encoded.row])
    coverage = encoded.get_token_coverage()
    token_count = coverage.shape[1]
    # Captum replaces the embedding layer's output, so that output must line up with the tokens.
    lookups: list[torch.Tensor] = []
    hook = backend.embedding.register_forward_pre_hook(lambda layer, inputs: lookups.extend(inputs[:1]))
    with hook, backend.evaluation_mode(), torch.no_grad():
        backend.compute_logits(batch)
    if len(lookups) != 1 or not torch.equal(lookups[0][..., :token_count], batch.ids):
        raise unsupported
    is_word_token = torch.as_tensor(coverage.any(axis=0), device=backend.device)

    def compute_target_output(*tensors: torch.Tensor) -> torch.Tensor:
        logits = backend.compute_logits(Batch(*tensors))
        if backend.output == "regression":
            return logits[:, target]
        return (logits.softmax(-1) if backend.output == "single-label" else logits.sigmoid())[:, target]

    max_tokens = _MAX_CPU_BATCH_TOKENS if backend.is_on_cpu else backend.max_batch_tokens // _GPU_BATCH_DIVISOR
    with backend.gradient_mode():
        attributions = LayerIntegratedGradients(compute_target_output, backend.embedding).attribute(
            batch.ids,
            baselines=batch.ids.masked_fill(is_word_token, backend.padding_id),
            additional_forward_args=tuple(batch[1:]),
            n_steps=steps,
            internal_batch_size=max(1, min(backend.batch_size, max_tokens // token_count)),
        )
    # Some models, such as Longformer, append padding of their own before the embedding layer.
    token_scores = attributions[0, :token_count].detach().cpu().double().sum(-1).numpy()
    words_per_token = coverage.sum(axis=0).clip(1)
    return Attribution(coverage @ (token_scores / words_per_token), passes=steps)


def estimate_integrated_gradients_calls(word_count: int, steps: int) -> int:
    """Count the unmasked text and each step."""
    return steps + 1
