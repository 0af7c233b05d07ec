import random

import pandas as pd
import pytest

import hexp
from hexp.experiments import datasets, demo
from hexp.experiments.datasets import SOURCES, Dataset, load_data
from hexp.experiments.specs import ModelSpec, SampleSpec


def write_split(directory, name, split, row_count=6):
    columns = {column: [f"{column} {i}  end" for i in range(row_count)] for column in SOURCES[name].columns}
    labels = [-1, *[0, 1] * row_count][:row_count]
    (directory / name).mkdir(parents=True, exist_ok=True)
    pd.DataFrame({**columns, "label": labels}).to_parquet(directory / name / f"{split}.parquet")


@pytest.mark.parametrize("name", SOURCES)
def test_load_data_reads_hexp_data_and_drops_unlabelled_rows(name, tmp_path, monkeypatch):
    write_split(tmp_path, name, "test")
    monkeypatch.setenv("HEXP_DATA", str(tmp_path))
    data = load_data(name, "test")
    assert (data.name, len(data), data.labels[0], data.origin) == (name, 5, SOURCES[name].classes[0], "HEXP_DATA")
    assert data.texts[0] in ("text 1 end", "sentence 1 end", ("premise 1 end", "hypothesis 1 end"))


@pytest.mark.parametrize(
    ("name", "stored", "expected"),
    [
        ("ag_news", "a social\\network for \\$5", "a social network for $5"),
        ("yelp_polarity", 'one\\ntwo \\"three\\"', 'one two "three"'),
        ("imdb", "one<br /><br />two\\none", "one two\\none"),
    ],
)
def test_clean_text_replaces_only_the_markup_of_its_data_set(name, stored, expected):
    assert datasets._clean_text(stored, SOURCES[name]) == expected


def test_load_data_caches_a_download_for_offline_use(monkeypatch, no_data):
    hub_datasets = pytest.importorskip("datasets")
    requests = []

    def load_dataset(*names, split):
        requests.append((*names, split))
        return hub_datasets.Dataset.from_dict({"sentence": ["fine"], "label": [1]})

    with monkeypatch.context() as online:
        online.setattr(datasets, "_is_on_hub", lambda repository: True)
        online.setattr(hub_datasets, "load_dataset", load_dataset)
        load_data("sst2", "validation")
    assert load_data("sst2", "validation").labels == ["positive"]
    assert requests == [("nyu-mll/glue", "sst2", "validation")]


def test_load_data_falls_back_only_on_request_and_under_the_generated_name(no_data):
    with pytest.raises(hexp.InputError, match=r"HEXP_DATA.*imdb/test\.parquet"):
        load_data("imdb", "test")
    with pytest.warns(datasets.DemoDataWarning, match="generated corpus"):
        data = load_data("imdb", "test", fallback=True)
    assert "generated" in repr(data)
    assert "imdb" not in repr(data).lower()


def test_load_data_rejects_an_unknown_split_of_a_generated_corpus(no_data):
    with pytest.raises(hexp.InputError, match="Unknown split 'dev'"):
        load_data("demo-reviews", "dev")
    with pytest.raises(hexp.InputError, match="Unknown split 'dev'"):
        load_data("sst2", "dev", fallback=True)


@pytest.mark.parametrize("name", demo.GENERATORS)
def test_generated_splits_are_disjoint(name):
    splits = [set(load_data(name, split).texts) for split in ("train", "validation", "test")]
    assert len(set.union(*splits)) == sum(map(len, splits))


def test_sample_is_stratified_nested_and_independent_of_row_order():
    data = load_data("demo-headlines", "test")
    shuffled = data.take(random.Random(0).sample(range(len(data)), len(data)))
    assert data.sample(20) == shuffled.sample(40).first(20) != data.sample(20, seed=1)
    assert pd.Series(data.sample(20).labels).value_counts().tolist() == [5] * 4


def test_get_examples_gives_nested_prefixes_of_one_permutation_of_the_population():
    splits = ("validation_matched", "validation_mismatched")
    sample = SampleSpec(Dataset("demo-pairs"), splits, order="random", population=30)
    examples = sample.get_examples(None)
    population = [text for split in splits for text in load_data("demo-pairs", split).texts[:30]]
    assert sorted(example.text for example in examples) == sorted(population)
    assert [example.text for example in examples[::2]] != population[:30]
    assert [example.split for example in examples[:4]] == [*splits, *splits]
    for count in (1, 7, 20):
        assert sample.get_examples(count) == examples[:count]


def test_model_spec_rejects_a_partial_training_set_in_the_paper_preset(tmp_path, monkeypatch):
    write_split(tmp_path, "ag_news", "train")
    monkeypatch.setenv("HEXP_DATA", str(tmp_path))
    with pytest.raises(hexp.InputError, match="5 of 120,000"):
        ModelSpec("cnn", "CNN", "cnn", training_data=Dataset("ag_news")).load("paper", tmp_path)
