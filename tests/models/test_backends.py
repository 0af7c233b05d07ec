"""Batching, call limits, device settings, and the ways in which a torch module is called."""

from itertools import pairwise

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import hexp
from hexp.models import devices
from hexp.models.backends.base import Backend, CallBudgetExhausted
from hexp.models.backends.batch import collate_tokens, concatenate_rows, get_row_lengths, group_by_length
from hexp.models.backends.language_model import SHARED_PATH
from hexp.models.backends.torch_backend import TorchBackend

TEXTS = ["good", "the plot was not bad at all", "a dull film"]
LABELS = ["no", "yes"]


class LengthBackend(Backend):
    """Returns each text's length, and raises `error` for a batch of more than `max_rows`."""

    batch_size = 8

    def __init__(self, error=None, max_rows=8):
        self.error = error
        self.max_rows = max_rows
        self.batch_sizes = []

    def run_batch(self, rows):
        self.batch_sizes.append(len(rows))
        if len(rows) > self.max_rows:
            raise self.error
        return np.array([[len(row)] for row in rows], dtype=float)


class BagOfEmbeddings(torch.nn.Module):
    def __init__(self, tokenizer, activation=None):
        super().__init__()
        torch.manual_seed(0)
        self.table = torch.nn.Embedding(len(tokenizer), 2)
        self.activation = activation or torch.nn.Identity()

    def forward(self, input_ids):
        return self.activation(self.table(input_ids).mean(1))


def compute_outputs_one_by_one(forward, tokenizer, texts=TEXTS):
    with torch.no_grad():
        return torch.cat([forward(**tokenizer(text, return_tensors="pt")) for text in texts]).float().numpy()


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        torch.OutOfMemoryError("CUDA"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes"),
        RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes."),
        RuntimeError("MPS backend out of memory"),
        RuntimeError("Invalid buffer size: 18.00 GB"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
)
def test_run_halves_the_batch_for_one_call_when_memory_runs_out(error):
    backend = LengthBackend(error, max_rows=2)
    rows = ["x" * length for length in range(12)]
    with backend.limit_calls(12):
        assert backend.run(rows)[:, 0].tolist() == list(range(12))
    assert backend.batch_sizes == [8, 4, 2, 2, 2, 2, 2, 2]
    assert backend.batch_size == 8


@pytest.mark.parametrize(("error", "max_rows"), [(RuntimeError("shapes differ"), 1), (MemoryError(), 0)])
def test_run_raises_an_error_that_a_smaller_batch_cannot_fix(error, max_rows):
    with pytest.raises(type(error)):
        LengthBackend(error, max_rows).run(["a", "b"])


def test_limit_calls_counts_failed_requests_of_its_own_backend_only():
    backend = LengthBackend(RuntimeError("timeout"), max_rows=2)
    with backend.limit_calls(7) as limit:
        backend.run(["a", "b"])
        with pytest.raises(RuntimeError):
            backend.run(["a", "b", "c"])
        LengthBackend().run(["a"] * 20)
        assert limit.remaining_calls == 2
        with pytest.raises(CallBudgetExhausted):
            backend.run(["a", "b", "c"])
    assert backend.batch_sizes == [2, 3]
    assert len(backend.run(["a"])) == 1


def test_assume_unchanged_skips_refreshes_inside_its_context(monkeypatch):
    backend = LengthBackend()
    inspections = []
    monkeypatch.setattr(backend, "inspect_model", lambda: inspections.append(1))
    with backend.assume_unchanged(), backend.assume_unchanged():
        backend.refresh()
    assert len(inspections) == 1
    backend.refresh()
    assert len(inspections) == 2


def test_compute_once_caches_only_inside_assume_unchanged():
    backend = LengthBackend()
    get_next = iter(range(9)).__next__
    with backend.assume_unchanged():
        assert backend.compute_once(get_next) == 0
        with backend.assume_unchanged():
            assert backend.compute_once(get_next) == 0
    assert [backend.compute_once(get_next), backend.compute_once(get_next)] == [1, 2]


@given(st.lists(st.integers(0, 40), min_size=1, max_size=30), st.integers(1, 9), st.integers(1, 99), st.integers(0, 20))
def test_group_by_length_makes_maximal_batches_within_the_limits(lengths, max_rows, max_tokens, max_padding):
    def fits(indices):
        batch_lengths = [lengths[index] for index in indices]
        size = len(indices) * max(batch_lengths)
        return len(indices) <= max_rows and size <= max_tokens and size - sum(batch_lengths) <= max_padding

    batches = list(
        group_by_length(np.array(lengths), max_rows=max_rows, max_tokens=max_tokens, max_padding=max_padding)
    )
    assert [index for batch in batches for index in batch] == sorted(range(len(lengths)), key=lengths.__getitem__)
    assert all(len(batch) == 1 or fits(batch) for batch in batches)
    assert not any(fits([*batch, next_batch[0]]) for batch, next_batch in pairwise(batches))


def test_collate_tokens_pads_rows_with_and_without_positions():
    rows = [
        np.array([[7, 8, 9], [0, 0, 1], [-1, 0, 1]], dtype=np.int32),
        np.array([[4, 5], [0, 1], [0, 1], [0, 6]], dtype=np.int32),
        np.zeros((3, 0), dtype=np.int32),
    ]
    batch = collate_tokens(concatenate_rows(rows), get_row_lengths(rows), padding_id=3, device=torch.device("cpu"))
    assert batch.ids.tolist() == [[7, 8, 9], [4, 5, 3], [3, 3, 3]]
    assert batch.token_type_ids.tolist() == [[0, 0, 1], [0, 1, 0], [0, 0, 0]]
    assert batch.segment_indices.tolist() == [[-1, 0, 1], [0, 1, -1], [-1, -1, -1]]
    assert batch.positions.tolist() == [[0, 1, 2], [0, 6, 2], [0, 1, 2]]
    assert batch.attention_mask.tolist() == [[1, 1, 1], [1, 1, 0], [1, 0, 0]]


def get_cudnn_settings():
    cudnn = torch.backends.cudnn
    return cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision, torch.backends.cuda.cudnn_sdp_enabled()


def test_a_network_on_a_gpu_runs_without_tf32_and_restores_the_settings(networks, monkeypatch):
    monkeypatch.setattr(TorchBackend, "is_on_cpu", False)
    model = networks["attbilstm"]
    original_settings = get_cudnn_settings()
    settings = set()
    with model.module.register_forward_pre_hook(lambda module, inputs: settings.add(get_cudnn_settings())):
        hexp.explain(model, TEXTS[1], "integrated-gradients", steps=2)
    assert settings == {("ieee", "ieee", False)}
    assert get_cudnn_settings() == original_settings


def test_integrated_gradients_works_when_the_user_has_set_fp32_precision(networks):
    expected = hexp.explain(networks["cnn"], TEXTS[1], "integrated-gradients").word_scores
    with devices.disable_cudnn_tf32():
        assert hexp.explain(networks["cnn"], TEXTS[1], "integrated-gradients").word_scores == expected


def test_gradient_mode_puts_only_recurrent_layers_in_training_mode(networks):
    backend = networks["attbilstm"].backend
    with backend.gradient_mode():
        assert [name for name, layer in backend.module.named_modules() if layer.training] == ["onward", "backward"]
    assert not any(layer.training for layer in backend.module.modules())


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize(
    ("activation", "output"),
    [
        (torch.nn.Sigmoid(), "multi-label"),
        (lambda logits: logits[..., None].sigmoid_().squeeze(-1).double(), "multi-label"),
        (torch.special.expit, "multi-label"),
        (lambda logits: 1 / (1 + torch.exp(-logits)), "multi-label"),
        (lambda logits: logits.exp() / logits.exp().sum(1, keepdim=True), "single-label"),
        (torch.nn.Softmax(dim=1), "single-label"),
        (lambda logits: (1000 * logits).softmax(1), "single-label"),
    ],
)
def test_a_final_activation_is_not_applied_twice(distilbert, activation, output, is_frozen):
    module = BagOfEmbeddings(distilbert.tokenizer, activation).requires_grad_(not is_frozen)
    model = hexp.load(module, tokenizer=distilbert.tokenizer, labels=LABELS)
    expected = compute_outputs_one_by_one(lambda input_ids, **others: module(input_ids), distilbert.tokenizer)
    assert model.output == output
    assert model.predict(TEXTS) == pytest.approx(expected, abs=1e-6)


def test_an_inner_sigmoid_is_not_taken_for_the_final_activation(distilbert):
    module = BagOfEmbeddings(distilbert.tokenizer, lambda logits: logits * logits.sigmoid())
    model = hexp.load(module, tokenizer=distilbert.tokenizer, labels=LABELS)
    expected = compute_outputs_one_by_one(lambda input_ids, **others: module(input_ids).softmax(1), model.tokenizer)
    assert model.predict(TEXTS) == pytest.approx(expected, abs=1e-6)


class MeanPoolingBert(transformers.BertForSequenceClassification):
    """Pools over every position, so padding would change its outputs."""

    def forward(self, input_ids, attention_mask=None, token_type_ids=None):
        hidden = self.bert(input_ids, attention_mask, token_type_ids).last_hidden_state
        return transformers.modeling_outputs.SequenceClassifierOutput(logits=self.classifier(hidden.mean(1)))


@pytest.mark.parametrize("origin", ["subclass", "remote code", "patched pooler"])
def test_a_module_that_pools_over_padding_is_never_padded(tiny, monkeypatch, origin):
    module, tokenizer = tiny("bert")
    if origin == "patched pooler":
        module.bert.pooler.forward = lambda hidden: hidden.mean(1)
    else:
        module.__class__ = MeanPoolingBert
    if origin == "remote code":
        monkeypatch.setattr(MeanPoolingBert, "__module__", "transformers_modules.owner.modeling")
    expected = compute_outputs_one_by_one(lambda **inputs: module.eval()(**inputs).logits.softmax(1), tokenizer)
    assert hexp.load(module, tokenizer=tokenizer).predict(TEXTS) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, ids: self.table(ids).mean(1),
        lambda self, ids, mask=None: self.table(ids).mean(1),
        lambda self, ids, attention_mask: self.table(ids * attention_mask).mean(1),
        lambda self, ids, **inputs: self.table(ids * inputs["attention_mask"]).mean(1),
        lambda self, attention_mask, input_ids: self.table(input_ids).mean(1),
        lambda self, **inputs: {"logits": self.table(inputs["input_ids"]).mean(1)},
    ],
)
def test_forward_receives_the_inputs_that_its_signature_names(distilbert, forward):
    reference_module = BagOfEmbeddings(distilbert.tokenizer)
    module = type("CustomModule", (BagOfEmbeddings,), {"forward": forward})(distilbert.tokenizer)
    model = hexp.load(module, tokenizer=distilbert.tokenizer, labels=LABELS)
    expected = compute_outputs_one_by_one(
        lambda input_ids, **others: reference_module(input_ids).softmax(1), distilbert.tokenizer
    )
    assert model.predict(TEXTS) == pytest.approx(expected, abs=1e-6)


def test_load_names_a_forward_parameter_that_it_cannot_fill(distilbert):
    module = type("CustomModule", (BagOfEmbeddings,), {"forward": lambda self, ids, masks: ids})(distilbert.tokenizer)
    with pytest.raises(hexp.InputError, match=r"CustomModule\.forward\(ids, masks\).*attention_mask.*'masks'"):
        hexp.load(module, tokenizer=distilbert.tokenizer, labels=LABELS)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_precision_reports_the_type_of_the_weights(tiny, precision):
    module, tokenizer = tiny()
    pipeline = transformers.pipeline(
        "text-classification", model=module.to(getattr(torch, precision)).eval(), tokenizer=tokenizer, device="cpu"
    )
    assert hexp.load(pipeline).backend.precision == precision


def test_longformer_supports_the_zero_mask_and_integrated_gradients(tiny):
    _, tokenizer = tiny("roberta")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
    config = transformers.LongformerConfig(
        vocab_size=len(tokenizer), attention_window=8, initializer_range=0.4, **sizes
    )
    module = transformers.LongformerForSequenceClassification(config).eval()
    model = hexp.load(module, tokenizer=tokenizer)
    inputs = tokenizer("a dull film", return_tensors="pt")
    explanation = hexp.explain(model, "a dull film", "loo", mask="zero", target=0)
    assert len(hexp.explain(model, "a dull film", "integrated-gradients", steps=2).word_scores) == 3
    with torch.no_grad():
        module.get_input_embeddings().weight[inputs["input_ids"][0, 2]] = 0
        expected = explanation.probability - module(**inputs).logits.softmax(1)[0, 0].item()
    assert explanation.word_scores[1] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("model_type", ["mistral", "gemma3_text"])
def test_the_shared_pass_equals_the_module_past_the_sliding_window(tiny, model_type):
    _, tokenizer = tiny("gpt2")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=len(tokenizer), intermediate_size=24, head_dim=8, sliding_window=40, **sizes
    )
    module = transformers.AutoModelForCausalLM.from_config(config)
    labels = ["not good at all", "very good indeed"]
    model = hexp.load(module, tokenizer=tokenizer, task="prompt", labels=labels, template="Review: {} Tone:")
    rows = [model.encoding.build_rows(text)[0] for text in ("good " * 60, "bad " * 60, "fine")]
    with model.backend.evaluation_mode(), torch.no_grad():
        expected = torch.cat([model.backend.compute_reference_logits([row]) for row in rows]).log_softmax(1).numpy()
    assert np.log(model.run(rows)) == pytest.approx(expected, abs=1e-4)
    assert model.backend.path == SHARED_PATH
