"""Checkpoints in directories, and on a mock hub on the loopback interface."""

import hashlib
import json
import socket
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from setfit import SetFitModel
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

import hexp
from hexp.models.classifier import UnseenWords
from hexp.models.hub import ModelSource
from tests.models.helpers import TEXTS, compute_logits, compute_probabilities, save_pretrained, serve_on_loopback

REPOSITORY = "someone/model"
NOT_FOUND_HEADERS = {"X-Error-Code": "EntryNotFound"}


def get_commit(revision):
    return hashlib.sha1(revision.encode()).hexdigest()


class HubHandler(BaseHTTPRequestHandler):
    """Serves one repository. Each subdirectory of ``server.root`` is a revision."""

    def do_HEAD(self):
        self.handle_request()

    def do_GET(self):
        self.wfile.write(self.handle_request())

    def handle_request(self):
        path = urlsplit(self.path).path
        is_api = path.startswith("/api/models/")
        if not path.removeprefix("/api/models").startswith(f"/{REPOSITORY}"):
            return self.send_headers(200 if path == "/" else 404, b"")
        action, revision, *filename_parts = [*path.partition(REPOSITORY)[2].split("/")[1:], "", ""][:-1]
        revision = revision or "main"
        directory = next(item for item in self.server.root.iterdir() if revision in (item.name, get_commit(item.name)))
        headers = {"X-Repo-Commit": get_commit(directory.name)}
        files = {str(item.relative_to(directory)): item.read_bytes() for item in directory.rglob("*") if item.is_file()}
        if is_api:
            return self.send_headers(200, self.describe_repository(action, filename_parts, directory.name, files))
        filename = "/".join(filter(None, filename_parts))
        if filename in self.server.failing_files:
            return self.send_headers(503, b"")
        if filename not in files:
            return self.send_headers(404, b"", {} if self.server.is_mirror else headers | NOT_FOUND_HEADERS)
        return self.send_headers(200, files[filename], headers | {"ETag": hashlib.sha1(files[filename]).hexdigest()})

    def describe_repository(self, action, filename_parts, revision, files):
        if action != "tree":
            siblings = [{"rfilename": name} for name in files]
            return json.dumps({"id": REPOSITORY, "sha": get_commit(revision), "siblings": siblings}).encode()
        entries = [
            {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for name, content in files.items()
            if name.startswith("/".join(filter(None, filename_parts)))
        ]
        return json.dumps(entries).encode()

    def send_headers(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch, tiny):
    """The mock hub. It depends on `tiny` so that the real tokenizers are loaded before the endpoint changes."""
    with serve_on_loopback(HubHandler) as server:
        server.root = tmp_path / "repository"
        server.failing_files = []
        server.is_mirror = False
        url_template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setenv("DISABLE_SAFETENSORS_CONVERSION", "1")
        monkeypatch.setattr("time.sleep", lambda seconds: None)
        yield server


@pytest.fixture
def checkpoint(tiny, tmp_path):
    return save_pretrained(tmp_path / "checkpoint", *tiny())


def edit_weights(directory, edit, filename="model.safetensors"):
    weights = {name: tensor.clone() for name, tensor in load_file(directory / filename).items()}
    edit(weights)
    save_file(weights, directory / filename, {"format": "pt"})


def edit_config(directory, **changes):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_load_reads_directory(tiny, checkpoint):
    assert hexp.load(checkpoint).predict(TEXTS) == pytest.approx(compute_probabilities(*tiny()), abs=1e-5)


def test_load_rejects_checkpoint_without_head(tiny, tmp_path):
    module, tokenizer = tiny()
    with pytest.raises(hexp.InputError, match="no trained classification head"):
        hexp.load(save_pretrained(tmp_path, module.base_model, tokenizer))


def test_load_rejects_token_classifier(tiny, tmp_path):
    module, tokenizer = tiny()
    with pytest.raises(hexp.InputError, match="does not classify whole texts"):
        hexp.load(save_pretrained(tmp_path, AutoModelForTokenClassification.from_config(module.config), tokenizer))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["MeanPoolingBert"]}, "saved as a MeanPoolingBert"),
        ({"auto_map": {"AutoModelForSequenceClassification": "modeling.Bert"}}, "remote code"),
        ({"num_hidden_layers": 3}, r"lacks weights.*layer\.2"),
        ({"num_hidden_layers": 1}, r"does not use.*layer\.1"),
        ({"id2label": dict(enumerate("abc"))}, r"another shape.*classifier"),
    ],
)
def test_load_rejects_checkpoint_that_differs_from_class(checkpoint, changes, message):
    edit_config(checkpoint, **changes)
    with pytest.raises(hexp.InputError, match=message):
        hexp.load(checkpoint)


def test_load_rejects_relative_position_weights(checkpoint):
    name = "bert.encoder.layer.0.attention.self.distance_embedding.weight"
    edit_weights(checkpoint, lambda weights: weights.update({name: torch.ones(9, 8)}))
    with pytest.raises(hexp.InputError, match="distance_embedding"):
        hexp.load(checkpoint)


def test_load_accepts_unused_pooler_of_roberta(tiny, tmp_path):
    directory = save_pretrained(tmp_path, *tiny("roberta"))
    edit_weights(directory, lambda weights: weights.update({"roberta.pooler.dense.bias": torch.ones(16)}))
    assert hexp.load(directory).predict(TEXTS) == pytest.approx(compute_probabilities(*tiny("roberta")), abs=1e-5)


def test_load_reports_git_lfs_pointer(checkpoint):
    (checkpoint / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    with pytest.raises(hexp.InputError, match="git lfs pull"):
        hexp.load(checkpoint)


def test_load_reads_sentencepiece_tokenizer(tiny, tmp_path):
    import sentencepiece

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS),
        user_defined_symbols="[CLS],[SEP]",
        model_prefix=tmp_path / "spm",
        vocab_size=24,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    module, _ = tiny("deberta-v2")
    assert hexp.explain(hexp.load(save_pretrained(tmp_path, module)), "cold soup").seen == (0, 1)


def test_new_head_replaces_saved_head_of_equal_size(tiny, checkpoint):
    saved, _ = tiny()
    module = ModelSource.resolve(checkpoint).load_classifier_with_new_head(["spam", "ham"])
    assert torch.equal(module.bert.pooler.dense.weight, saved.bert.pooler.dense.weight)
    assert not torch.equal(module.classifier.weight, saved.classifier.weight)
    assert not module.classifier.bias.any()


@pytest.mark.parametrize("has_head", [False, True])
@pytest.mark.parametrize(("layer_count", "message"), [(3, "lacks weights"), (1, "does not use")])
def test_new_head_requires_complete_base_model(tiny, tmp_path, has_head, layer_count, message):
    module, _ = tiny()
    edit_config(save_pretrained(tmp_path, module if has_head else module.base_model), num_hidden_layers=layer_count)
    with pytest.raises(hexp.InputError, match=message):
        ModelSource.resolve(tmp_path).load_classifier_with_new_head(["spam", "ham"])


def create_adapter(tiny, directory, model_type="bert", **lora_options):
    """Save a base encoder and a three-class LoRA adapter. Returns the adapted module and its tokenizer."""
    module, tokenizer = tiny(model_type)
    base_directory = save_pretrained(directory / "base", module.base_model, tokenizer)
    base = AutoModelForSequenceClassification.from_pretrained(base_directory, num_labels=3)
    adapted = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", init_lora_weights=False, **lora_options))
    save_pretrained(directory / "adapter", adapted)
    return adapted, tokenizer


def test_load_reads_adapter_with_its_head(tiny, tmp_path):
    adapted, tokenizer = create_adapter(tiny, tmp_path)
    for model in (hexp.load(tmp_path / "adapter", output="single-label"), hexp.load(adapted, tokenizer=tokenizer)):
        assert "plain pass" in repr(model)
        assert model.predict(TEXTS) == pytest.approx(compute_probabilities(adapted, tokenizer), abs=1e-5)


def test_load_requires_output_type_of_adapter(tiny, tmp_path):
    adapted, tokenizer = create_adapter(tiny, tmp_path)
    with pytest.raises(hexp.InputError, match="output='multi-label'"):
        hexp.load(tmp_path / "adapter")
    adapted.config.problem_type = "multi_label_classification"
    expected = compute_logits(adapted, tokenizer).sigmoid().numpy()
    model = hexp.load(save_pretrained(tmp_path / "adapter", adapted.config))
    assert model.predict(TEXTS) == pytest.approx(expected, abs=1e-5)


def test_load_takes_output_type_from_base_only_if_adapter_keeps_its_head(tiny, checkpoint, tmp_path):
    _, tokenizer = tiny()
    base = AutoModelForSequenceClassification.from_pretrained(checkpoint)
    adapted = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", init_lora_weights=False))
    directory = save_pretrained(tmp_path / "adapter", adapted)
    assert hexp.load(directory).predict(TEXTS) == pytest.approx(compute_probabilities(adapted, tokenizer), abs=1e-5)
    base.classifier.modules_to_save.default.weight.data += 0.1
    save_pretrained(directory, adapted)
    with pytest.raises(hexp.InputError, match="output='multi-label'"):
        hexp.load(directory)
    expected = compute_logits(adapted, tokenizer).sigmoid().numpy()
    assert hexp.load(directory, output="multi-label").predict(TEXTS) == pytest.approx(expected, abs=1e-5)


def test_load_does_not_give_a_retrained_head_the_class_names_of_the_base(tiny, tmp_path):
    module, tokenizer = tiny()
    labels = [f"class {name}" for name in "abc"[: module.config.num_labels]]
    module.config.id2label = dict(enumerate(labels))
    base = AutoModelForSequenceClassification.from_pretrained(save_pretrained(tmp_path / "base", module, tokenizer))
    adapted = get_peft_model(base, LoraConfig(task_type="SEQ_CLS"))
    base.classifier.modules_to_save.default.weight.data += 0.1
    directory = save_pretrained(tmp_path / "adapter", adapted)
    assert hexp.load(directory, output="single-label").labels[0] == "LABEL_0"
    assert hexp.load(directory, output="single-label", labels=labels[::-1]).labels == labels[::-1]


def test_load_rejects_a_softmax_over_one_logit(tiny):
    module, tokenizer = tiny()
    with pytest.raises(hexp.InputError, match="softmax is always 1"):
        hexp.load(module, tokenizer=tokenizer, labels=["toxic"], output="single-label")


def test_load_rejects_adapter_without_deberta_pooler(tiny, tmp_path):
    create_adapter(tiny, tmp_path / "incomplete", "deberta-v2")
    with pytest.raises(hexp.InputError, match=r"pooler\.dense"):
        hexp.load(tmp_path / "incomplete" / "adapter", output="single-label")
    adapted, tokenizer = create_adapter(tiny, tmp_path, "deberta-v2", modules_to_save=["pooler"])
    model = hexp.load(tmp_path / "adapter", output="single-label")
    assert model.predict(TEXTS) == pytest.approx(compute_probabilities(adapted, tokenizer), abs=1e-5)


def test_load_rejects_adapter_with_missing_weight(tiny, tmp_path):
    create_adapter(tiny, tmp_path)
    edit_weights(tmp_path / "adapter", lambda weights: weights.pop(min(weights)), "adapter_model.safetensors")
    with pytest.raises(hexp.InputError, match="missing adapter keys"):
        hexp.load(tmp_path / "adapter", output="single-label")


def create_setfit(tiny, directory, strategy=None, **config):
    """Fit a SetFit model and save it in `directory`."""
    module, tokenizer = tiny(**config)
    body_directory = save_pretrained(directory, module.base_model, tokenizer)
    model = SetFitModel.from_pretrained(str(body_directory), labels=["bad", "good"], multi_target_strategy=strategy)
    model.model_head.fit(model.encode(TEXTS), [[1, 0], [0, 1]] if strategy else [0, 1])
    model.save_pretrained(directory)
    return model


@pytest.mark.parametrize(("strategy", "output"), [(None, "single-label"), ("multi-output", "multi-label")])
def test_load_reads_setfit(tiny, tmp_path, strategy, output):
    setfit_model = create_setfit(tiny, tmp_path, strategy)
    expected = setfit_model.predict_proba(TEXTS, as_numpy=True)
    for source in (setfit_model, tmp_path):
        model = hexp.load(source)
        assert (model.labels, model.output) == (["bad", "good"], output)
        assert model.predict(TEXTS) == pytest.approx(expected[..., 1] if strategy else expected, abs=1e-5)


def test_setfit_reports_truncation(tiny, tmp_path):
    setfit_model = create_setfit(tiny, tmp_path, max_position_embeddings=6)
    model = hexp.load(setfit_model)
    text = "a b c unwatchably e f"
    with pytest.warns(UnseenWords):
        model.predict([text])
    with pytest.warns(UnseenWords):
        explanation = hexp.explain(model, text, "loo", target="good")
    assert explanation.seen == (0, 1, 2, 3)
    assert explanation.probability == pytest.approx(setfit_model.predict_proba([text])[0, 1].item(), abs=1e-5)
    assert not model.encoding.is_truncated("a b c d")


def test_load_rejects_setfit_with_incomplete_body(tiny, tmp_path):
    create_setfit(tiny, tmp_path)
    edit_config(tmp_path, num_hidden_layers=3)
    with pytest.raises(hexp.InputError, match="lacks weights"):
        hexp.load(tmp_path)


def test_load_reads_setfit_body_and_head_of_revision(tiny, hub):
    expected = create_setfit(tiny, hub.root / "v1").predict_proba(TEXTS, as_numpy=True)
    create_setfit(tiny, hub.root / "main", max_position_embeddings=99)
    model = hexp.load(REPOSITORY, revision="v1", allow_pickle=True)
    assert model.revision == get_commit("v1")
    assert model.predict(TEXTS) == pytest.approx(expected, abs=1e-5)


def test_load_reports_hub_failure_for_setfit_head(tiny, hub):
    create_setfit(tiny, hub.root / "main")
    hub.failing_files = ["model_head.pkl"]
    with pytest.raises(hexp.InputError, match="503"):
        hexp.load(REPOSITORY, allow_pickle=True)


def test_load_unpickles_no_setfit_head_by_default(tiny, hub, monkeypatch):
    create_setfit(tiny, hub.root / "main")
    monkeypatch.setattr("joblib.load", lambda *arguments: pytest.fail("The head was unpickled."))
    with pytest.raises(hexp.InputError, match="allow_pickle=True"):
        hexp.load(REPOSITORY)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_load_unpickles_weights_only_when_allowed(tiny, hub, is_sharded):
    module, tokenizer = tiny()
    directory = save_pretrained(hub.root / "main", module, tokenizer)
    (directory / "model.safetensors").unlink()
    torch.save(module.state_dict(), directory / "pytorch_model.bin")
    if is_sharded:
        index = {"metadata": {}, "weight_map": dict.fromkeys(module.state_dict(), "pytorch_model.bin")}
        (directory / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(hexp.InputError, match="allow_pickle=True"):
        hexp.load(REPOSITORY)
    model = hexp.load(REPOSITORY, allow_pickle=True)
    assert model.predict(TEXTS) == pytest.approx(compute_probabilities(module, tokenizer), abs=1e-5)


def test_load_unpickles_adapter_only_when_allowed(tiny, hub, tmp_path):
    adapted, tokenizer = create_adapter(tiny, tmp_path)
    adapted.save_pretrained(hub.root / "main", safe_serialization=False)
    with pytest.raises(hexp.InputError, match="allow_pickle=True"):
        hexp.load(REPOSITORY, output="single-label")
    model = hexp.load(REPOSITORY, output="single-label", allow_pickle=True)
    assert model.predict(TEXTS) == pytest.approx(compute_probabilities(adapted, tokenizer), abs=1e-5)


def test_load_reads_trained_model_from_hub(hub):
    options = {"width": 8, "epochs": 1, "max_words": 2, "keep": "last", "device": "cpu"}
    trained = hexp.train("cnn", TEXTS * 4, ["bad", "good"] * 4, out=hub.root / "main", **options)
    assert hexp.load(REPOSITORY).compute_hash() == trained.compute_hash()


@pytest.mark.parametrize("is_mirror", [False, True])
def test_load_uses_cache_when_hub_is_unreachable(tiny, hub, monkeypatch, is_mirror):
    hub.is_mirror = is_mirror
    save_pretrained(hub.root / "main", *tiny())
    online = hexp.load(REPOSITORY)
    monkeypatch.setattr("hexp.models.hub.get_hub_status", lambda: None)
    offline = hexp.load(REPOSITORY)
    assert (offline.revision, offline.compute_hash()) == (get_commit("main"), online.compute_hash())


def test_load_reports_missing_directory_and_unreachable_hub(tmp_path, monkeypatch):
    with pytest.raises(hexp.InputError, match="not a model directory"):
        hexp.load(tmp_path / "nothing")
    with socket.create_server(("127.0.0.1", 0)) as silent_server:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{silent_server.getsockname()[1]}")
        monkeypatch.setattr("hexp.models.hub.TIMEOUT_SECONDS", 0.2)
        with pytest.raises(hexp.InputError, match="unreachable"):
            hexp.load("nobody/nothing")


def test_run_records_name_and_revision(distilbert):
    model = hexp.load(distilbert.name, revision=distilbert.revision, name="candidate", device="cpu")
    run = hexp.explain_many(model, ["fine"])
    assert len(model.revision) == 40
    assert (run[0].model, run[0].revision) == ("candidate", model.revision)
    assert (run.settings["model"], run.settings["revision"]) == ("candidate", model.revision)
