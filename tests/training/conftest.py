import pytest

import hexp
from hexp.experiments import load_data


@pytest.fixture(scope="session")
def reviews():
    return load_data("demo-reviews", "train").sample(200)


@pytest.fixture(scope="session")
def encoder_directory(tiny, tmp_path_factory):
    """A tiny RoBERTa that is saved without a head."""
    directory = tmp_path_factory.mktemp("encoder")
    module, tokenizer = tiny("roberta")
    module.base_model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="session")
def train_small(reviews, encoder_directory):
    """Trains a narrow network on the first `row_count` generated texts. ``encoder`` names `encoder_directory`."""
    pairs = load_data("demo-pairs", "train").sample(200)

    def train(network="cnn", row_count=200, **options):
        data = (pairs if network == "decomposable-attention" else reviews).first(row_count)
        options = {"width": 16, "batch_size": 32, "device": "cpu", **options}
        return hexp.train(encoder_directory if network == "encoder" else network, data.texts, data.labels, **options)

    return train
