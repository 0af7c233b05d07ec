"""The fast paths, compared with the module's own forward pass."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hexp
from hexp.models import devices
from hexp.models.backends import torch_backend
from hexp.models.backends.cpu_fast_path import fused_bert, linear
from hexp.models.backends.torch_backend import FUSED_PATH, HALF_WEIGHTS_PATH, ONEDNN_PATH, PLAIN_PATH, TorchBackend
from hexp.text import split_text

FUSED_MODEL_TYPES = ["bert", "distilbert", "roberta", "xlm-roberta"]
PAIR = ("an unwatchably dull film about very little", "it was fine, really")
RELATIVE_ATTENTION = {"relative_attention": True, "position_biased_input": False, "pos_att_type": ["p2c", "c2p"]}
TEXT = "a fine day"


@pytest.fixture(params=[False, True], ids=["default-library", "onednn"])
def uses_onednn(request, monkeypatch):
    if request.param and not linear.has_onednn():
        pytest.skip("This machine has no oneDNN.")
    monkeypatch.setattr(linear, "is_onednn_faster", lambda: request.param)
    return request.param


@pytest.fixture
def simulate_gpu(monkeypatch):
    """Take every branch for an accelerator, with the tensors on the CPU."""
    monkeypatch.setattr(TorchBackend, "is_on_cpu", False)
    monkeypatch.setattr(devices, "supports_bfloat16", lambda device: True)


def predict_with_module(module, tokenizer, text=TEXT):
    with torch.no_grad():
        return copy.deepcopy(module).eval()(**tokenizer(text, return_tensors="pt")).logits.softmax(1).numpy()


def predict_row_by_row(model, rows):
    with model.backend.evaluation_mode(), torch.no_grad():
        return torch.cat([model.backend.compute_reference_logits([row]) for row in rows]).softmax(1).numpy()


def sample_masked_rows(model, text, seed=0):
    """Return rows in every mask mode, with from no word to every word removed."""
    document = split_text(text)
    dropped = np.random.default_rng(seed).random((12, len(document.words))) < np.linspace(0, 1, 12)[:, None]
    encoded = model.encoding.encode(document)
    return [row for mask in model.masks for row in encoded.build_masked_rows(dropped, mask, None)]


@pytest.mark.parametrize(
    ("model_type", "config"), [*((name, {}) for name in FUSED_MODEL_TYPES), ("bert", {"hidden_act": "relu"})]
)
def test_fused_bert_equals_the_module_in_every_mask_mode(tiny_model, uses_onednn, model_type, config):
    model = tiny_model(model_type, **config)
    assert len(model.masks) == 4
    for text in (PAIR, PAIR[0]):
        rows = sample_masked_rows(model, text)
        assert model.run(rows) == pytest.approx(predict_row_by_row(model, rows), abs=1e-5)
    assert "(fused pass)" in repr(model)


def test_pretrained_models_use_the_fused_pass(distilbert, minilm):
    for model in (distilbert, minilm):
        rows = sample_masked_rows(model, PAIR)[::4]
        assert np.log(model.run(rows)) == pytest.approx(np.log(predict_row_by_row(model, rows)), abs=1e-4)
        assert model.backend.path == FUSED_PATH


@given(st.lists(st.sampled_from(["good", "not", "plot", "zzz"]), min_size=1, max_size=9), st.integers(0, 9))
def test_fused_cnn_equals_the_module(networks, words, seed):
    model = networks["cnn"]
    model.backend.refresh()
    rows = sample_masked_rows(model, " ".join(words), seed)
    assert model.run(rows) == pytest.approx(predict_row_by_row(model, rows), abs=1e-5)
    assert model.backend.path == FUSED_PATH


@pytest.mark.parametrize("model_type", ["electra", "gpt2"])
def test_other_architectures_use_onednn_where_it_is_faster(tiny, uses_onednn, model_type):
    module, tokenizer = tiny(model_type)
    model = hexp.load(module, tokenizer=tokenizer)
    assert model.predict([TEXT]) == pytest.approx(predict_with_module(module, tokenizer), abs=1e-5)
    assert model.backend.path == (ONEDNN_PATH if uses_onednn else PLAIN_PATH)


@pytest.mark.skipif(not linear.has_onednn(), reason="This machine has no oneDNN.")
@pytest.mark.parametrize(("speedup", "expected"), [(0.8, False), (2.0, True)])
def test_is_onednn_faster_measures_once_for_the_machine(tmp_path, monkeypatch, speedup, expected):
    measurements = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(linear, "measure_onednn_speedup", lambda: measurements.append(speedup) or speedup)
    decide_in_new_process = linear.is_onednn_faster.__wrapped__
    assert [decide_in_new_process(), decide_in_new_process(), len(measurements)] == [expected, expected, 1]
    (path,) = tmp_path.glob("hexp/*")
    path.write_text("damaged")
    assert [decide_in_new_process(), len(measurements)] == [expected, 2]
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))  # Nothing can be written below a file.
    assert decide_in_new_process() == expected


@pytest.mark.skipif(not linear.has_onednn(), reason="This machine has no oneDNN.")
def test_measure_onednn_speedup_compares_the_fastest_time_of_each_library(monkeypatch):
    durations = [9, 1, 4, 2] * 3  # The default library and oneDNN alternate.
    clock = (reading for duration in durations for reading in (0, duration))
    monkeypatch.setattr(linear.time, "thread_time", clock.__next__)
    assert linear.measure_onednn_speedup() == 4


class DoublingLinear(torch.nn.Linear):
    def forward(self, inputs):
        return 2 * super().forward(inputs)


MODIFICATIONS = {
    "hook": lambda layer: layer.register_forward_hook(lambda module, inputs, outputs: outputs.roll(1, -1)),
    "subclass": lambda layer: setattr(layer, "__class__", DoublingLinear),
    "patch": lambda layer: setattr(layer, "forward", lambda inputs: 0 * inputs),
    "weights": lambda layer: layer.weight.data[:4].neg_(),
}


@pytest.mark.parametrize("modification", MODIFICATIONS)
@pytest.mark.parametrize("loads_first", [False, True])
def test_refresh_detects_a_modified_module(tiny, uses_onednn, modification, loads_first):
    module, tokenizer = tiny()
    original_probabilities = predict_with_module(module, tokenizer)
    model = hexp.load(module, tokenizer=tokenizer) if loads_first else None
    MODIFICATIONS[modification](module.bert.encoder.layer[0].attention.self.value)
    model = model or hexp.load(module, tokenizer=tokenizer)
    expected = predict_with_module(module, tokenizer)
    assert expected != pytest.approx(original_probabilities, abs=1e-4)
    assert hexp.explain(model, TEXT, target=0).probability == pytest.approx(expected[0, 0], abs=1e-5)
    assert (model.backend.path == FUSED_PATH) == (modification == "weights")


@pytest.mark.parametrize(
    ("faulty_method", "reason"), [(lambda self, hidden, context: hidden, "logits differ"), (None, "TypeError")]
)
def test_a_faulty_fast_path_is_rejected_with_its_reason(tiny, monkeypatch, caplog, faulty_method, reason):
    monkeypatch.setattr(fused_bert._FusedLayer, "apply_feed_forward", faulty_method)
    module, tokenizer = tiny()
    with caplog.at_level("INFO", logger="hexp"):
        model = hexp.load(module, tokenizer=tokenizer)
    assert model.backend.path.startswith(PLAIN_PATH)
    assert reason in model.backend.rejected_paths[FUSED_PATH]
    assert reason in caplog.text
    assert model.predict([TEXT]) == pytest.approx(predict_with_module(module, tokenizer), abs=1e-5)


def test_a_fast_path_that_is_wrong_only_on_long_rows_is_rejected(tiny, monkeypatch):
    compute_logits = fused_bert.FusedBert.__call__
    monkeypatch.setattr(
        fused_bert.FusedBert, "__call__", lambda self, rows: compute_logits(self, [row[:, :100] for row in rows])
    )
    module, tokenizer = tiny()
    model = hexp.load(module, tokenizer=tokenizer)
    long_text = "good " * 100 + "bad " * 100
    assert model.predict([long_text]) == pytest.approx(predict_with_module(module, tokenizer, long_text), abs=1e-5)
    assert "logits differ" in model.backend.rejected_paths[FUSED_PATH]


@pytest.mark.parametrize("is_native", [False, True])
def test_bfloat16_uses_the_fused_pass_and_warns_if_emulated(distilbert, monkeypatch, recwarn, is_native):
    if is_native and not devices.supports_bfloat16(torch.device("cpu")):
        pytest.skip("This machine has no bfloat16 instructions.")
    monkeypatch.setattr(devices, "supports_bfloat16", lambda device: is_native)
    model = hexp.load(distilbert.module, tokenizer=distilbert.tokenizer, precision="bfloat16")
    assert len([warning for warning in recwarn if "no bfloat16" in str(warning.message)]) == (0 if is_native else 1)
    assert 0 < np.abs(np.log(model.predict(PAIR) / distilbert.predict(PAIR))).max() < 0.1
    assert model.backend.path == FUSED_PATH


def test_a_model_with_packed_weights_can_be_pickled(tiny_model, uses_onednn):
    model = tiny_model()
    assert pickle.loads(pickle.dumps(model)).predict(PAIR) == pytest.approx(model.predict(PAIR))


def test_explain_inspects_the_module_once(tiny_model, monkeypatch):
    model = tiny_model()
    model.batch_size = 2
    inspected_modules = []
    monkeypatch.setattr(torch_backend, "is_unmodified_module", lambda module: not inspected_modules.append(module))
    hexp.explain(model, PAIR[0], "he-loo")
    assert inspected_modules == [model.module]


@pytest.mark.parametrize("model_type", [*FUSED_MODEL_TYPES, "electra"])
def test_padded_gpu_batches_equal_the_module(tiny, simulate_gpu, model_type):
    module, tokenizer = tiny(model_type)
    model = hexp.load(module, tokenizer=tokenizer)
    texts = [TEXT, *PAIR]
    assert len(list(model.backend.iter_batches([model.encoding.build_rows(text)[0] for text in texts]))) == 1
    expected = np.vstack([predict_with_module(module, tokenizer, text) for text in texts])
    assert model.predict(texts) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("model_type", "config", "is_padded"),
    [
        ("albert", {"embedding_size": 8}, True),
        ("deberta", {**RELATIVE_ATTENTION, "pooler_hidden_size": 16}, True),
        ("deberta-v2", {**RELATIVE_ATTENTION, "position_buckets": 4, "conv_kernel_size": 3}, True),
        ("modernbert", {"local_attention": 4, "classifier_pooling": "mean"}, True),
        ("mpnet", {}, True),
        ("mobilebert", {"embedding_size": 8, "intra_bottleneck_size": 8}, False),
    ],
)
def test_lengths_share_a_batch_only_if_padding_changes_nothing(tiny_model, simulate_gpu, model_type, config, is_padded):
    model = tiny_model(model_type, **config)
    rows = [row for text in (TEXT, PAIR) for row in sample_masked_rows(model, text)]
    assert (len(list(model.backend.iter_batches(rows))) == 1) == is_padded
    assert model.run(rows) == pytest.approx(predict_row_by_row(model, rows), abs=1e-5)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_on_a_gpu_uses_a_copy_that_follows_the_module(tiny, simulate_gpu, precision):
    module, tokenizer = tiny()
    model = hexp.load(module, tokenizer=tokenizer, precision=precision)
    for _ in ("as loaded", "after the weights changed"):
        errors = np.abs(model.predict([TEXT]) - predict_with_module(module, tokenizer))
        assert 1e-6 < errors.max() < 0.03
        assert model.backend.path == HALF_WEIGHTS_PATH
        module.classifier.bias.data[0] += 2
    assert {weight.dtype for weight in module.parameters()} == {torch.float32}
    assert module.training


@pytest.mark.parametrize("network", ["cnn", "attbilstm"])
def test_copy_with_precision_leaves_the_original_in_float32(networks, simulate_gpu, network):
    backend = networks[network].backend.copy_with_precision("float32")
    rows = sample_masked_rows(networks[network], "the plot was not bad")
    expected = backend.run(rows)
    half_backend = backend.copy_with_precision("bfloat16")
    half_backend.refresh()
    assert 0 < np.abs(half_backend.run(rows) - expected).max() < 0.05
    assert half_backend.path == HALF_WEIGHTS_PATH
    assert (backend.run(rows) == expected).all()


@pytest.mark.parametrize("name", ["bert", "distilbert", "roberta", "cnn", "attbilstm", "decomposable-attention"])
def test_run_batch_reads_nothing_back_from_the_device(tiny_model, networks, monkeypatch, name):
    """A tensor on the meta device has no values, so any read of one raises, as does any tensor left on the CPU."""
    model = copy.deepcopy(networks[name]) if name in networks else tiny_model(name)
    rows = sample_masked_rows(model, PAIR[0] if name in ("cnn", "attbilstm") else PAIR)
    backend = model.backend.copy_with_precision("float32")
    backend.module.to("meta")
    monkeypatch.setattr(TorchBackend, "device", torch.device("meta"))
    with backend.evaluation_mode(), torch.inference_mode():
        logits = backend.run_batch(rows)
    assert logits.is_meta
    assert logits.shape == (len(rows), len(model.labels))
