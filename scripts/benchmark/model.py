"""Model calls on a CPU.

Times are CPU seconds on one thread. Each ratio is within one run, from medians of five interleaved repeats, or from
three for the small networks and one for BERT-base and the prompted models. The text is one sentence of 20 words. The
baseline is transformers' own float32 forward pass on 96 rows of that text, at the best of three batch sizes.
"""

import time
from functools import partial
from itertools import batched
from typing import Any

import numpy as np
import psutil
import torch
from transformers import AutoModelForSequenceClassification

import hexp
from benchmark.timing import TEXT, Rows, make_numbered_text, measure_seconds
from hexp.experiments import SST2_MODEL
from hexp.experiments.specs import BERT_MODEL
from hexp.methods import lime, sffa
from hexp.models import Classifier
from hexp.models.devices import supports_bfloat16
from hexp.text import split_text

LANGUAGE_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small")
BASELINE_BATCH_SIZES = (16, 48, 96)
BASELINE_ROW_COUNT = 96


measure_cpu_seconds = partial(measure_seconds, clock=time.process_time)


@torch.inference_mode()
def compare_with_transformers(
    name: str, module: Any, tokenizer: Any, precision: str = "float32", repeats: int = 5
) -> Rows:
    model = hexp.load(module, tokenizer=tokenizer, precision=precision)
    batches = [tokenizer([TEXT] * size, return_tensors="pt") for size in BASELINE_BATCH_SIZES]
    expected = module(**batches[0]).logits[0].log_softmax(0).numpy()
    error = np.abs(expected - np.log(model.predict([TEXT])[0])).max()
    batch_seconds = measure_cpu_seconds(*(partial(module, **batch) for batch in batches), repeats=1)
    best_batch = batches[np.argmin(batch_seconds / BASELINE_BATCH_SIZES)]
    hexp.explain(model, TEXT, "random")  # The first explanation hashes the weights.
    call_counts = []
    hexp_seconds, baseline_seconds = measure_cpu_seconds(
        lambda: call_counts.append(hexp.explain(model, TEXT, "he-loo").calls),
        lambda: [module(**best_batch) for _ in range(BASELINE_ROW_COUNT // len(best_batch["input_ids"]))],
        repeats=repeats,
    )
    rate = call_counts[0] / hexp_seconds
    baseline_rate = BASELINE_ROW_COUNT / baseline_seconds
    yield (
        f"Calls a second inside `he-loo`, {name}, {precision} ({model.backend.path})",
        f"**{rate / baseline_rate:.2f}×**: {rate:.0f} against {baseline_rate:.0f}; "
        f"log-probabilities within {error:.0e}",
    )


def measure_memory(module: Any, tokenizer: Any) -> Rows:
    module(**tokenizer(TEXT, return_tensors="pt"))
    bytes_before = psutil.Process().memory_info().rss
    model = hexp.load(module, tokenizer=tokenizer)
    added_bytes = psutil.Process().memory_info().rss - bytes_before
    encoder_bytes = sum(weight.nbytes for weight in model.backend.list_copied_weights())
    yield (
        "Memory that loading BERT-base adds to the module's",
        f"{added_bytes / 1e6:.0f} MB, or {added_bytes / encoder_bytes:.2f} of its encoder",
    )


def compare_training_precisions() -> Rows:
    texts = [f"{index} {TEXT}" for index in range(48)]
    rates = {}
    for precision in ("float32", "bfloat16"):
        model = hexp.train(
            BERT_MODEL, texts, [0, 1] * 24, precision=precision, epochs=1, validation=0, batch_size=16, device="cpu"
        )
        token_count = len(texts) * model.encoding.build_rows(texts[0])[0].shape[1]
        rates[precision] = token_count / model.history[0]["seconds"]
    yield (
        "Fine-tuning BERT-base, tokens a second, mixed precision against float32 (3 steps)",
        f"**{rates['bfloat16'] / rates['float32']:.2f}×**: {rates['bfloat16']:.0f} against {rates['float32']:.0f}",
    )


@torch.inference_mode()
def measure_fast_path_speedup(model: Classifier, rows: Any, plain_batch_size: int, repeats: int = 3) -> float:
    def run_plain() -> None:
        for batch in batched(rows, plain_batch_size):
            model.backend.compute_plain_logits(batch)

    fast_seconds, plain_seconds = measure_cpu_seconds(partial(model.run, rows), run_plain, repeats=repeats)
    return plain_seconds / fast_seconds


def measure_prompted_model(name: str) -> Rows:
    instructions = "Read the review with care, and judge how its writer felt about the film as a whole. " * 9
    template = f"{instructions}Review: {{}}\nPositive or negative?"
    model = hexp.load(name, task="prompt", labels=["negative", "positive"], template=template, device="cpu")
    document = split_text(TEXT)
    one_token_words = [0, 1, 2, 4, 5, 8, 9, 10]  # Dropping any of them leaves prompts of equal length.
    dropped = np.eye(len(document.words), dtype=bool)[one_token_words]
    rows = model.encoding.encode(document).build_masked_rows(dropped, "del", None)
    model.run(rows[:1])  # The fast path is checked on the first row of this length.
    yield (
        f"{name}, 8 prompts of {rows[0].shape[1]} tokens, against a plain pass for each of 2 labels",
        f"**{measure_fast_path_speedup(model, rows, plain_batch_size=len(rows), repeats=1):.1f}×**",
    )


def measure_small_network(network: str) -> Rows:
    words = make_numbered_text(60).split()
    texts = [" ".join(words[index % 10 :][:50]) for index in range(256)]
    model = hexp.train(network, texts[:20], [0, 1] * 10, sffa=True, epochs=1, device="cpu")
    kept = lime.sample_masks(500, 50, np.random.default_rng(0))
    rows = model.encoding.encode(split_text(texts[0])).build_masked_rows(~kept, "pad", None)
    speedup = measure_fast_path_speedup(model, rows, plain_batch_size=100)
    yield f"{network}, 500 masks of 50 words ({model.backend.path})", f"**{speedup:.1f}×** its own forward pass"
    batch_seconds, tree_seconds = measure_cpu_seconds(
        partial(sffa.compute_word_scores, model, texts), partial(hexp.explain, model, texts[0], "sffa")
    )
    yield (
        f"SFFA on that {network}",
        f"word scores in batches {1000 * batch_seconds / len(texts):.2f} ms a text; "
        f"one tree {1000 * tree_seconds:.1f} ms",
    )


def generate_rows() -> Rows:
    yield "What", "Measured"
    distilbert = hexp.load(SST2_MODEL, device="cpu")
    tokenizer = distilbert.tokenizer
    bert = AutoModelForSequenceClassification.from_pretrained(BERT_MODEL).eval()
    yield from measure_memory(bert, tokenizer)
    yield from compare_with_transformers("DistilBERT", distilbert.module, tokenizer)
    yield from compare_with_transformers("BERT-base", bert, tokenizer, repeats=1)
    if supports_bfloat16(torch.device("cpu")):
        yield from compare_with_transformers("DistilBERT", distilbert.module, tokenizer, "bfloat16")
        yield from compare_training_precisions()
    for name in LANGUAGE_MODELS:
        yield from measure_prompted_model(name)
    for network in ("cnn", "attbilstm"):
        yield from measure_small_network(network)
