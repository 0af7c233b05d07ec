"""The training loop, with learning rate schedules, early stopping and checkpoints."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hexp.errors import InputError
from hexp.models import devices
from hexp.models.backends.batch import get_row_lengths
from hexp.models.backends.torch_backend import TorchBackend
from hexp.models.backends.transformer import TransformerBackend
from hexp.models.classifier import Classifier
from hexp.models.encodings.base import TokenRow
from hexp.progress import ProgressCallback, show_progress
from hexp.training import checkpoint
from hexp.training.config import Recipe
from hexp.training.loss import compute_embedding_loss, get_sffa_layers

logger = logging.getLogger(__name__)

MIN_ACCURACY_GAIN = 0.002
"""Under the plateau schedule, a smaller gain in validation accuracy does not count as an improvement."""
MIN_CHECKPOINT_SECONDS = 60
"""A checkpoint is written after an epoch if this much time has passed since the last one."""
MAX_CHECKPOINT_SECONDS = 600
"""A checkpoint is written within an epoch if this much time has passed since the last one."""
MAX_MICROBATCH_TOKENS = 4096
"""A transformer's batch is split to this size, since one long text pads every other row to its length."""
_BATCHES_PER_SORTING_POOL = 16
_LOSS_READ_INTERVAL_STEPS = 50
"""Reading a loss waits for the device, so losses are read in groups."""
_MAX_SFFA_WARMUP_FRACTION = 0.35
"""The fraction of the first two epochs that may run without the embedding loss, since any epoch may be the best."""
_PLATEAU_LR_FACTOR = 0.5
_MIN_PROBABILITY = 1e-12

type EpochMetrics = dict[str, float]


class Examples(NamedTuple):
    """Tokenized texts, and the class index of each."""

    rows: Sequence[TokenRow]
    class_indices: np.ndarray


def sample_batches(lengths: np.ndarray, batch_size: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Return the row indices of one epoch's batches. Rows of similar `lengths` share a batch, the shortest first."""
    order = rng.permutation(len(lengths))
    pool_size = _BATCHES_PER_SORTING_POOL * batch_size
    batches = []
    for pool in np.split(order, range(pool_size, len(order), pool_size)):
        sorted_pool = pool[np.argsort(lengths[pool], kind="stable")]
        batches += np.split(sorted_pool, range(batch_size, len(pool), batch_size))
    return [batches[index] for index in rng.permutation(len(batches))]


def split_into_microbatches(indices: np.ndarray, lengths: np.ndarray, max_tokens: float) -> list[np.ndarray]:
    """Split a batch recursively where that saves the most padding, until each microbatch fits or is one row.

    Args:
        indices: The batch's row indices.
        lengths: The length of each of these rows, in ascending order.
        max_tokens: The maximum size of a microbatch, padding included.
    """
    row_count = len(indices)
    if row_count == 1 or row_count * lengths[-1] <= max_tokens:
        return [indices]

    def rank_split(index: int) -> tuple[int, int]:
        saved_padding = index * (lengths[-1] - lengths[index - 1])
        return saved_padding, min(index, row_count - index)

    split = max(range(1, row_count), key=rank_split)
    return [
        *split_into_microbatches(indices[:split], lengths[:split], max_tokens),
        *split_into_microbatches(indices[split:], lengths[split:], max_tokens),
    ]


def find_best_epoch(history: Sequence[EpochMetrics]) -> EpochMetrics:
    """Return the epoch in `history` with the highest validation accuracy, then the lowest loss; or else the last."""
    if "validation_accuracy" not in history[-1]:
        return history[-1]
    return max(history, key=lambda metrics: (metrics["validation_accuracy"], -metrics["validation_loss"]))


class Trainer:
    """Trains a model in place. Every random choice is seeded, so a resumed run equals an uninterrupted one.

    Args:
        model: The model, on its device.
        recipe: The settings.
        training_examples: The examples that are trained on.
        validation_examples: The examples that select the best epoch. There may be none.
        precision: ``float32``, or ``bfloat16`` for autocast.
        checkpoint_path: The file that is resumed from and saved to, if any.
        preprocessing_version: That by which the examples were made. A checkpoint records it.

    Attributes:
        history: The metrics of each finished epoch.
        step_losses: The cross-entropy and the embedding loss of each step of the current epoch.
        best_weights: The weights after the best epoch so far.
    """

    def __init__(
        self,
        model: Classifier,
        recipe: Recipe,
        *,
        training_examples: Examples,
        validation_examples: Examples,
        precision: str,
        checkpoint_path: Path | None,
        preprocessing_version: int,
    ) -> None:
        assert isinstance(model.backend, TorchBackend)
        self.model = model
        self.backend = model.backend
        self.device = self.backend.device
        self.recipe = recipe
        self.training_examples = training_examples
        self.validation_examples = validation_examples
        self.precision = precision
        self.checkpoint_path = checkpoint_path
        self.preprocessing_version = preprocessing_version

        embedding, head = get_sffa_layers(model)
        self.has_embedding_loss = head.in_features == embedding.embedding_dim
        other_weights = [weight for weight in model.module.parameters() if weight is not embedding.weight]
        weight_groups: list[dict[str, Any]] = [{"params": [embedding.weight]}, {"params": other_weights}]
        self.optimizer = torch.optim.Adam(weight_groups, fused=True)
        self.row_lengths = get_row_lengths(training_examples.rows)
        self.steps_per_epoch = math.ceil(len(training_examples.rows) / recipe.batch_size)
        max_warmup_steps = int(_MAX_SFFA_WARMUP_FRACTION * self.steps_per_epoch * min(2, recipe.epochs))
        self.sffa_start_step = min(recipe.warmup_steps, max_warmup_steps)

        self.history: list[EpochMetrics] = []
        self.step_losses: list[list[float]] = []
        self.best_weights: checkpoint.StateDict = {}
        self._unread_losses: list[Tensor] = []
        self._last_checkpoint_time = time.monotonic()

    def fit(self) -> list[EpochMetrics]:
        """Train, leave the best epoch's weights in the model, and return the history.

        Raises:
            InputError: The loss is no longer finite.
        """
        if self.checkpoint_path is not None and self.checkpoint_path.exists():
            self._load_checkpoint(self.checkpoint_path)
        module = self.model.module
        is_plateau = self.recipe.schedule == "plateau"
        remaining_steps = (self.recipe.epochs - len(self.history)) * self.steps_per_epoch - len(self.step_losses)
        progress = show_progress(f"training {self.model.name}", None if is_plateau else remaining_steps, "batch")
        with progress as advance, devices.disable_cudnn_attention():
            while not self._is_finished():
                self.history.append(self._train_epoch(len(self.history), advance))
                self.step_losses = []
                logger.info("Training %s: %s", self.model.name, self.history[-1])
                if self._count_epochs_since_best() == 0:
                    self.best_weights = {
                        name: value.to("cpu", copy=True) for name, value in module.state_dict().items()
                    }
                elif is_plateau:  # Validation did not improve. The next epoch halves the learning rates.
                    module.load_state_dict(self.best_weights)
                self._save_checkpoint_after(MIN_CHECKPOINT_SECONDS)
        module.load_state_dict(self.best_weights)
        module.zero_grad()
        module.eval()
        return self.history

    def _is_finished(self) -> bool:
        if len(self.history) >= self.recipe.epochs:
            return True
        return self._count_epochs_without_improvement() >= self.recipe.patience

    def _count_epochs_since_best(self) -> int:
        return len(self.history) - int(find_best_epoch(self.history)["epoch"]) if self.history else 0

    def _count_epochs_without_improvement(self) -> int:
        if self.recipe.schedule != "plateau" or not self.history or not self.validation_examples.rows:
            return self._count_epochs_since_best()
        threshold = find_best_epoch(self.history)["validation_accuracy"] - MIN_ACCURACY_GAIN
        first_epoch = next(metrics["epoch"] for metrics in self.history if metrics["validation_accuracy"] >= threshold)
        return len(self.history) - int(first_epoch)

    def _get_lr_multiplier(self, step: int) -> float:
        if self.recipe.schedule == "plateau":
            is_worse_than_best = [
                find_best_epoch(self.history[: index + 1]) is not metrics for index, metrics in enumerate(self.history)
            ]
            return _PLATEAU_LR_FACTOR ** sum(is_worse_than_best)
        step_count = self.steps_per_epoch * self.recipe.epochs
        warmup_step_count = int(self.recipe.lr_warmup * step_count)
        if step < warmup_step_count:
            return (step + 1) / warmup_step_count
        if self.recipe.schedule == "constant":
            return 1.0
        return 1 - (step - warmup_step_count) / (step_count - warmup_step_count)

    def _train_epoch(self, epoch_index: int, advance: ProgressCallback) -> EpochMetrics:
        start_time = time.perf_counter()
        rng = np.random.default_rng([self.recipe.seed, epoch_index])
        epoch_seed = int(rng.integers(2**31))
        first_step = len(self.step_losses)
        if first_step == 0:  # Otherwise the checkpoint has restored the CPU's generator.
            torch.manual_seed(epoch_seed)
        self.model.module.train()
        batches = sample_batches(self.row_lengths, self.recipe.batch_size, rng)
        for batch_index in range(first_step, len(batches)):
            # An accelerator's generator is seeded for each step, so a checkpoint can resume on any device.
            devices.seed_accelerator(self.device, epoch_seed + batch_index)
            step = epoch_index * self.steps_per_epoch + batch_index
            self._unread_losses.append(self._train_step(step, batches[batch_index]))
            if len(self._unread_losses) >= _LOSS_READ_INTERVAL_STEPS:
                self._read_losses()
            advance(1)
            self._save_checkpoint_after(MAX_CHECKPOINT_SECONDS)
        self._read_losses()
        cross_entropy, embedding_loss = np.mean(self.step_losses, axis=0).tolist()
        return {
            "epoch": epoch_index + 1,
            "loss": cross_entropy,
            "embedding_loss": embedding_loss,
            **self._compute_validation_metrics(),
            "seconds": round(time.perf_counter() - start_time, 2),
        }

    def _read_losses(self) -> None:
        """Move `_unread_losses` from the device to `step_losses`, and check that they are finite."""
        if not self._unread_losses:
            return
        losses = torch.stack(self._unread_losses).cpu().numpy()
        self._unread_losses = []
        self._check_finite(losses)
        self.step_losses += losses.tolist()

    def _check_finite(self, values: np.ndarray) -> None:
        if not np.isfinite(values).all():
            raise InputError(f"Training diverged to NaN. Lower `learning_rate` ({self.recipe.learning_rate}).")

    def _compute_validation_metrics(self) -> Mapping[str, float]:
        rows, class_indices = self.validation_examples
        if not rows:
            return {}
        self.backend.refresh()
        probabilities = self.backend.run(rows)
        self._check_finite(probabilities)
        gold_probabilities = probabilities[np.arange(len(rows)), class_indices]
        return {
            "validation_loss": float(-np.log(gold_probabilities.clip(_MIN_PROBABILITY)).mean()),
            "validation_accuracy": float((probabilities.argmax(1) == class_indices).mean()),
        }

    def _train_step(self, step: int, indices: np.ndarray) -> Tensor:
        """Update the weights on the rows at `indices`, and return their cross-entropy and embedding loss."""
        multiplier = self._get_lr_multiplier(step)
        embedding_group, other_group = self.optimizer.param_groups
        embedding_group["lr"] = self.recipe.embedding_rate * multiplier
        other_group["lr"] = self.recipe.learning_rate * multiplier
        max_tokens = MAX_MICROBATCH_TOKENS if isinstance(self.backend, TransformerBackend) else math.inf
        uses_embedding_loss = self.recipe.sffa and step >= self.sffa_start_step
        self.optimizer.zero_grad()
        losses = [
            self._accumulate_gradients(microbatch, len(microbatch) / len(indices), uses_embedding_loss)
            for microbatch in split_into_microbatches(indices, self.row_lengths[indices], max_tokens)
        ]
        self.optimizer.step()
        return torch.stack(losses).sum(0)

    def _accumulate_gradients(self, indices: np.ndarray, batch_fraction: float, uses_embedding_loss: bool) -> Tensor:
        """Add a microbatch's gradients, and return its two losses. Both are weighted by `batch_fraction`."""
        batch = self.backend.collate([self.training_examples.rows[index] for index in indices.tolist()])
        gold_indices = devices.copy_to_device(self.training_examples.class_indices[indices], self.device)
        with ExitStack() as stack:
            if isinstance(self.backend, TransformerBackend):
                stack.enter_context(self.backend.skip_unread_tokens())
            if self.precision == "bfloat16":
                stack.enter_context(torch.autocast(self.device.type, torch.bfloat16))
            logits = self.backend.compute_logits(batch).float()
        cross_entropy = functional.cross_entropy(logits, gold_indices)
        if self.has_embedding_loss:
            target_indices = gold_indices if self.recipe.sffa_target == "gold" else logits.argmax(1)
            with torch.set_grad_enabled(uses_embedding_loss):
                embedding_loss = compute_embedding_loss(self.model, batch, target_indices)
        else:  # Vectors of different widths have no cosine. The history records the distance of orthogonal vectors.
            embedding_loss = torch.ones_like(cross_entropy)
        loss = cross_entropy + embedding_loss / self.recipe.lam if uses_embedding_loss else cross_entropy
        (batch_fraction * loss).backward()
        return batch_fraction * torch.stack([cross_entropy, embedding_loss]).detach()

    def _save_checkpoint_after(self, interval_seconds: float) -> None:
        """Write a checkpoint if `interval_seconds` have passed since the last. The keys in it are stored names."""
        if self.checkpoint_path is None or time.monotonic() - self._last_checkpoint_time < interval_seconds:
            return
        self._read_losses()
        state_dicts = {"now": self.model.module.state_dict(), "random": {"cpu": torch.get_rng_state()}}
        if self.step_losses or self._count_epochs_since_best():  # Otherwise the current weights are the best.
            state_dicts["best"] = self.best_weights
        for weight_index, moments in self.optimizer.state_dict()["state"].items():
            state_dicts[f"adam{weight_index}"] = moments
        metadata = {
            "identity": self.model.recipe,
            "history": self.history,
            "losses": self.step_losses,
            "preprocessing": self.preprocessing_version,
        }
        checkpoint.write_checkpoint(self.checkpoint_path, state_dicts, metadata)
        self._last_checkpoint_time = time.monotonic()

    def _load_checkpoint(self, path: Path) -> None:
        metadata = checkpoint.read_metadata(path)
        state_dicts = checkpoint.read_state_dicts(path)
        self.history = metadata["history"]
        self.step_losses = metadata["losses"]
        self.best_weights = state_dicts.get("best", state_dicts["now"])
        self.model.module.load_state_dict(state_dicts["now"])
        optimizer_state = {
            int(name.removeprefix("adam")): moments for name, moments in state_dicts.items() if name.startswith("adam")
        }
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": optimizer_state})
        if self.step_losses:
            torch.set_rng_state(state_dicts["random"]["cpu"])
