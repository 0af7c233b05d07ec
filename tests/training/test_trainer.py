import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hexp
from hexp.experiments import load_data
from hexp.models import devices
from hexp.training import checkpoint, trainer
from hexp.training.api import select_validation_rows
from hexp.training.trainer import Trainer, find_best_epoch, split_into_microbatches

STEPS_PER_EPOCH = 6  # 180 training rows in batches of 32.


def record_steps(monkeypatch, interrupt_at=None):
    """Return a list that receives each step's number. The first attempt at step `interrupt_at` is interrupted."""
    steps = []
    train_step = Trainer._train_step

    def train_step_and_record(self, step, indices):
        steps.append(step)
        if step == interrupt_at and steps.count(step) == 1:
            raise KeyboardInterrupt
        return train_step(self, step, indices)

    monkeypatch.setattr(Trainer, "_train_step", train_step_and_record)
    return steps


def test_split_into_microbatches_isolates_a_long_row():
    indices = np.arange(32)
    assert list(map(len, split_into_microbatches(indices, np.array([20] * 30 + [25, 500]), 4096))) == [31, 1]
    assert list(map(len, split_into_microbatches(indices, np.full(32, 512), 4096))) == [8] * 4


@given(st.lists(st.integers(1, 60), min_size=1, max_size=20).map(sorted).map(np.array), st.integers(1, 400))
def test_split_into_microbatches_keeps_every_row_within_the_limit(lengths, max_tokens):
    indices = np.arange(len(lengths))
    microbatches = split_into_microbatches(indices, lengths, max_tokens)
    assert np.concatenate(microbatches).tolist() == indices.tolist()
    assert all(len(rows) == 1 or len(rows) * lengths[rows].max() <= max_tokens for rows in microbatches)
    assert len(microbatches) == 1 or len(indices) * lengths.max() > max_tokens


@pytest.mark.parametrize("sffa", [False, True])
def test_microbatches_have_the_gradient_of_the_whole_batch(train_small, tiny, tmp_path, monkeypatch, sffa):
    for component in tiny("bert", hidden_dropout_prob=0, attention_probs_dropout_prob=0):
        component.save_pretrained(tmp_path)
    gradients = []
    microbatch_sizes = []
    accumulate_gradients = Trainer._accumulate_gradients

    def record_gradient(optimizer):
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        gradients.append(torch.cat([weight.grad.flatten() for weight in weights]))

    def record_size(self, indices, *arguments):
        microbatch_sizes.append(len(indices))
        return accumulate_gradients(self, indices, *arguments)

    def compute_loss(max_tokens):
        monkeypatch.setattr(trainer, "MAX_MICROBATCH_TOKENS", max_tokens)
        return train_small(tmp_path, 24, sffa=sffa, epochs=1, validation=0, precision="float32").history[0]["loss"]

    monkeypatch.setattr(torch.optim.Adam, "step", record_gradient)
    monkeypatch.setattr(Trainer, "_accumulate_gradients", record_size)
    assert compute_loss(10**6) == pytest.approx(compute_loss(100), abs=1e-5)
    assert microbatch_sizes[0] == sum(microbatch_sizes[1:]) == 24
    assert len(set(microbatch_sizes[1:])) > 1
    assert (gradients[0] - gradients[1]).norm() < 1e-4 * gradients[0].norm()


@pytest.mark.parametrize(
    ("options", "multipliers"),
    [
        ({}, [1, 5 / 6, 4 / 6, 3 / 6, 2 / 6, 1 / 6]),
        ({"lr_warmup": 0.4}, [1 / 2, 1, 1, 3 / 4, 2 / 4, 1 / 4]),
        ({"lr_warmup": 0.5, "schedule": "constant"}, [1 / 3, 2 / 3, 1, 1, 1, 1]),
    ],
)
def test_learning_rates_follow_the_schedule(train_small, monkeypatch, options, multipliers):
    rates = []
    monkeypatch.setattr(
        torch.optim.Adam, "step", lambda self: rates.append([group["lr"] for group in self.param_groups])
    )
    model = train_small(row_count=64, epochs=3, validation=0, embedding_rate=0.5, learning_rate=0.1, **options)
    assert np.array(rates) == pytest.approx(np.outer(multipliers, [0.5, 0.1]))
    assert model.recipe.get("lr_warmup") == options.get("lr_warmup")


def test_training_resumes_after_an_epoch_to_the_same_weights(train_small, tmp_path, monkeypatch):
    options = {"sffa": True, "epochs": 4, "patience": 9}
    expected_hash = train_small(**options).hash_weights()
    monkeypatch.setattr(trainer, "MIN_CHECKPOINT_SECONDS", 0)
    steps = record_steps(monkeypatch, interrupt_at=2 * STEPS_PER_EPOCH + 1)
    with pytest.raises(KeyboardInterrupt):
        train_small(**options, out=tmp_path)
    with pytest.raises(hexp.InputError, match="`lam` was"):
        train_small(**options, lam=0.1, out=tmp_path)
    steps_before = len(steps)
    for _ in ("resumes", "loads the finished model"):
        assert train_small(**options, out=tmp_path).hash_weights() == expected_hash
    assert steps[steps_before:] == list(range(2 * STEPS_PER_EPOCH, 4 * STEPS_PER_EPOCH))
    assert not (tmp_path / checkpoint.FILENAME).exists()


@pytest.mark.parametrize("network", ["cnn", "encoder"])
@pytest.mark.parametrize("has_device_generator", [False, True])
def test_training_resumes_within_an_epoch_to_the_same_weights(
    train_small, tmp_path, monkeypatch, network, has_device_generator
):
    if has_device_generator:  # As on a GPU, dropout uses a generator that the checkpoint does not restore.
        monkeypatch.setattr(devices, "seed_accelerator", lambda device, seed: torch.default_generator.manual_seed(seed))
        monkeypatch.setattr(torch, "set_rng_state", lambda state: None)
    expected_model = train_small(network, sffa=True, epochs=2)
    monkeypatch.setattr(trainer, "MAX_CHECKPOINT_SECONDS", 0)
    steps = record_steps(monkeypatch, interrupt_at=8)
    with pytest.raises(KeyboardInterrupt):
        train_small(network, sffa=True, epochs=2, out=tmp_path)
    model = train_small(network, sffa=True, epochs=2, out=tmp_path)
    assert model.hash_weights() == expected_model.hash_weights()
    assert model.history[-1]["loss"] == expected_model.history[-1]["loss"]
    assert steps == [*range(9), *range(8, 2 * STEPS_PER_EPOCH)]


def test_training_lasts_while_validation_improves_by_default(recwarn):
    data = load_data("demo-reviews", "train").sample(600)
    history = hexp.train("cnn", data.texts, data.labels, sffa=True, width=32, device="cpu").history
    assert len(history) == np.argmax([metrics["validation_accuracy"] for metrics in history]) + 4
    assert find_best_epoch(history)["validation_accuracy"] > 0.75
    assert not [warning for warning in recwarn if "chance" in str(warning.message)]


def test_early_stopping_keeps_the_best_epoch(reviews):
    labels = np.random.default_rng(0).integers(2, size=len(reviews))
    options = {"epochs": 50, "patience": 2, "validation": 0.3, "learning_rate": 0.02, "width": 16, "batch_size": 32}
    model = hexp.train("cnn", reviews.texts, labels, device="cpu", **options)
    best = max(model.history, key=lambda metrics: (metrics["validation_accuracy"], -metrics["validation_loss"]))
    assert len(model.history) == best["epoch"] + 2 < 50
    is_validation = select_validation_rows(reviews.texts, labels, 0.3, seed=0)
    probabilities = model.predict(np.array(reviews.texts)[is_validation])
    gold_probabilities = probabilities[np.arange(len(probabilities)), labels[is_validation]]
    assert -np.log(gold_probabilities).mean() == pytest.approx(best["validation_loss"])


def test_training_without_validation_keeps_the_last_epoch(train_small, monkeypatch):
    weights = []
    train_epoch = Trainer._train_epoch

    def train_epoch_and_record(self, *arguments):
        metrics = train_epoch(self, *arguments)
        weights.append(self.backend.head.weight.detach().clone())
        return metrics

    monkeypatch.setattr(Trainer, "_train_epoch", train_epoch_and_record)
    model = train_small(epochs=5, validation=0)
    assert [torch.equal(model.backend.head.weight, weight) for weight in weights] == [False] * 4 + [True]
