"""The interface that the manual and notebooks of commit 6867fda show must keep working.

``released.json`` was generated from that commit. Remove an entry only together with an upgrade step in the changelog.
"""

import inspect
import json
import pkgutil
from pathlib import Path

import pytest

import hexp
from hexp.cli import main
from hexp.experiments import committed_results, load_data, reproduce, table
from tests.toys import load_toy_model, score_by_keywords

RELEASED = json.loads((Path(__file__).parent / "released.json").read_text())


@pytest.mark.parametrize(("name", "pattern"), RELEASED["signatures"].items())
def test_signature_accepts_the_released_calls(name, pattern):
    """In a pattern, ``*`` is keyword-only, ``=`` is optional, and ``_`` is documented only by position."""
    signature = inspect.signature(pkgutil.resolve_name(name))
    positional = [parameter for parameter in pattern.split() if not parameter.startswith("*")]
    keywords = [parameter.strip("*=") for parameter in pattern.split() if parameter.startswith("*")]
    signature.bind(*positional, **dict.fromkeys(keywords))
    signature.bind(*(parameter for parameter in positional if not parameter.endswith("=")))
    for expected, actual in zip(positional, signature.parameters):
        assert expected.rstrip("=") in ("_", actual)


@pytest.mark.parametrize(
    "name",
    ["hexp.Group", "hexp.InputError", "hexp.Reason", "hexp.experiments.NLI_MODEL", "hexp.experiments.SST2_MODEL"],
)
def test_name_resolves(name):
    assert pkgutil.resolve_name(name)


@pytest.mark.parametrize(("method", "defaults"), RELEASED["methods"].items())
def test_method_keeps_its_options_and_defaults(networks, method, defaults):
    common_options = {"target": 0, "mask": "pad", "replacement": None, "unit": "glued", "seed": 1, "max_calls": 99}
    explicit = hexp.explain(networks["cnn"], "not bad", method, **common_options, **defaults)
    assert explicit == hexp.explain(networks["cnn"], "not bad", method, **common_options)
    assert defaults.items() <= explicit.settings.items()


def test_train_keeps_its_options():
    texts = ["a", "b"] * 4
    labels = [0, 1] * 4
    model = hexp.train("cnn", texts, labels, width=2, epochs=1)
    options = {name: model.recipe[name] for name in RELEASED["training_options"].split()}
    assert hexp.train("cnn", texts, labels, **options).predict(texts).tolist() == model.predict(texts).tolist()
    assert {"epoch", "loss", "embedding_loss", "validation_loss", "validation_accuracy"} <= set(model.history[0])


def test_results_keep_their_attributes(tmp_path):
    (tmp_path / "in.csv").write_text("text\nnot good at all\n")
    rows = hexp.read_texts(tmp_path / "in.csv")
    model = load_toy_model(score_by_keywords)
    run = hexp.explain_many(model, rows.texts)
    explanation = run[0]
    expected = [
        (rows, "texts labels ids problems"),
        (model, "labels name predict batch_size"),
        (run, "failures"),
        (explanation, "text words offsets boundary predicted target probability method method_version settings model"),
        (explanation, "revision output calls id gold reasons scale versus baseline value word_effects flip enough"),
        (explanation, "fidelity word_scores seen unresolved groups word_labels levels"),
        (explanation.reasons[0], "positions effect synergy"),
        (explanation.flip, "positions predicted probability"),
        (explanation.groups[0], "positions score children interaction label resolved adjacent"),
        (explanation.levels[0], "groups scores"),
        (hexp.diff(run, run), "texts fixed broken reasons"),
        (load_data("demo-pairs", "test"), "name texts labels sample with_words"),
    ]
    assert [name for value, names in expected for name in names.split() if not hasattr(value, name)] == []


@pytest.mark.parametrize(("command", "flags"), RELEASED["flags"].items())
def test_command_keeps_its_flags(command, flags, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert set(flags.split()) <= set(capsys.readouterr().out.replace(",", " ").split())


@pytest.mark.filterwarnings("ignore:.*generated corpus")
def test_experiment_names_resolve():
    reproduce(RELEASED["experiments"].split(), "quick", dry_run=True)
    with pytest.raises(hexp.InputError, match="never-released"):
        reproduce(["never-released"], "quick", dry_run=True)


def test_table_names_resolve():
    results = committed_results()
    assert all(table(results, name) for name in RELEASED["tables"].split())
