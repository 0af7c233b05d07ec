"""The papers' data sets, from the directory in ``HEXP_DATA``, the Hugging Face hub, or a generated corpus."""

import os
from collections.abc import Callable, Iterable
from copy import replace
from dataclasses import dataclass
from functools import cache
from http import HTTPStatus
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from hexp.errors import InputError, check_choice, warn_user, wrap_parse_errors
from hexp.experiments import demo
from hexp.models import hub
from hexp.storage import compute_hash, write_atomically
from hexp.text import Text, get_segments, join_segments

SENTIMENT_CLASSES = ("negative", "positive")
_NLI_CLASSES = ("entailment", "neutral", "contradiction")
_NEWS_CLASSES = ("World", "Sports", "Business", "Sci/Tech")
_NLI_COLUMNS = ("premise", "hypothesis")

MIN_COMPLETE_FRACTION = 0.99
"""A copy with this fraction of a public training split counts as complete: removing duplicates loses less."""


class DatasetSource(NamedTuple):
    """Where a public data set comes from and how to read it.

    Attributes:
        hub_path: The arguments of `datasets.load_dataset`. Empty if the hub has no copy in this form.
        public_rows: The number of rows in the public training split.
        fallback: The generated corpus that replaces it in the quick preset.
        replacements: The data set's own markup, and the plain text for each, so that copies agree on their words.
    """

    display_name: str
    hub_path: tuple[str, ...]
    public_rows: int
    columns: tuple[str, ...] = ("text",)
    classes: tuple[str, ...] = SENTIMENT_CLASSES
    fallback: str = "demo-reviews"
    replacements: tuple[tuple[str, str], ...] = ()


SOURCES = {
    "sst2": DatasetSource("SST-2", ("nyu-mll/glue", "sst2"), 67_349, columns=("sentence",)),
    "mnli": DatasetSource(
        "MNLI", ("nyu-mll/glue", "mnli"), 392_702, columns=_NLI_COLUMNS, classes=_NLI_CLASSES, fallback="demo-pairs"
    ),
    "imdb": DatasetSource("IMDB", ("stanfordnlp/imdb",), 25_000, replacements=(("<br />", " "),)),
    "yelp_polarity": DatasetSource(
        "Yelp", ("fancyzhx/yelp_polarity",), 560_000, replacements=(("\\n", " "), ('\\"', '"'))
    ),
    "ag_news": DatasetSource(
        "AG News",
        ("fancyzhx/ag_news",),
        120_000,
        classes=_NEWS_CLASSES,
        fallback="demo-headlines",
        replacements=(("\\$", "$"), ("\\", " ")),
    ),
    "snli": DatasetSource(
        "SNLI", ("stanfordnlp/snli",), 549_367, columns=_NLI_COLUMNS, classes=_NLI_CLASSES, fallback="demo-pairs"
    ),
    "sst2_sentences": DatasetSource("SST-2 sentences", (), 6_920, columns=("sentence",)),
}
_ANNOTATED_DATASET_NAMES = {"yelp_hat": "YELP-HAT", "sst_trees": "SST trees"}


class DemoDataWarning(UserWarning):
    """A generated corpus replaces a public data set."""


def get_display_name(key: str) -> str:
    """Return the name of a data set in tables and messages."""
    if key in SOURCES:
        return SOURCES[key].display_name
    if key in demo.GENERATORS:
        return f"{key} (generated)"
    return _ANNOTATED_DATASET_NAMES.get(key, key)


@dataclass(frozen=True, repr=False)
class DataSplit:
    """One split of a data set.

    Attributes:
        name: The data set's key.
        labels: The class name of each text.
        origin: ``HEXP_DATA``, ``hub``, ``generated`` or ``user``.
    """

    name: str
    split: str
    texts: list[Text]
    labels: list[str]
    origin: str = "user"

    def __len__(self) -> int:
        return len(self.texts)

    def __repr__(self) -> str:
        return f"<{get_display_name(self.name)}, {self.split}: {len(self):,} texts>"

    def take(self, indices: Iterable[int]) -> DataSplit:
        """Return the rows at `indices`, in that order."""
        indices = list(indices)
        return replace(self, texts=[self.texts[i] for i in indices], labels=[self.labels[i] for i in indices])

    def first(self, count: int | None) -> DataSplit:
        """Return the first `count` rows, or all rows if `count` is None."""
        return self.take(range(len(self))[:count])

    def with_words(self, min_words: int, max_words: int) -> DataSplit:
        """Return the rows whose number of space-separated words is within the bounds, inclusive."""
        word_counts = map(count_words, self.texts)
        return self.take(index for index, count in enumerate(word_counts) if min_words <= count <= max_words)

    def shuffle(self, seed: int = 0) -> DataSplit:
        """Return the distinct texts in a random order that depends on `seed` and not on the order of the rows."""
        # Sorting by label makes the row kept for a repeated text independent of the row order too.
        index_by_text = {self.texts[i]: i for i in sorted(range(len(self)), key=self.labels.__getitem__)}
        return self.take(sorted(index_by_text.values(), key=lambda i: compute_hash([seed, self.texts[i]])))

    def sample(self, count: int | None, seed: int = 0) -> DataSplit:
        """Return a stratified sample of distinct texts. A larger sample extends a smaller one.

        Args:
            count: The number of texts, or None for all.
            seed: Seeds `shuffle`. The classes then alternate.
        """
        shuffled = self.shuffle(seed)
        indices_by_label: dict[str, list[int]] = {label: [] for label in sorted(set(self.labels))}
        for index, label in enumerate(shuffled.labels):
            indices_by_label[label].append(index)
        return shuffled.take(interleave(indices_by_label.values())[:count])


@dataclass(frozen=True)
class Dataset:
    """A reference to a data set whose splits are loaded on demand.

    Attributes:
        fallback: Use a generated corpus if the data set is unavailable.
        loader: Loads a split by name, for a data set that is derived or is not in `SOURCES`.
    """

    key: str
    fallback: bool = False
    loader: Callable[[str], DataSplit] | None = None

    def load(self, split: str) -> DataSplit:
        if self.loader is not None:
            return self.loader(split)
        return load_data(self.key, split, fallback=self.fallback)


def count_words(text: Text) -> int:
    """Count the space-separated words of a text, or of both texts of a pair."""
    return sum(len(segment.split()) for segment in get_segments(text))


def interleave[T](sequences: Iterable[Iterable[T]]) -> list[T]:
    """Take one item from each sequence in turn, until all are exhausted.

    >>> interleave(["ab", "xyz"])
    ['a', 'x', 'b', 'y', 'z']
    """
    return [item for items in zip_longest(*sequences) for item in items if item is not None]


def find_local_file(name: str, split: str) -> Path | None:
    """Return the path of ``$HEXP_DATA/<name>/<split>.parquet``, or None if there is no such file."""
    directory = os.environ.get("HEXP_DATA")
    if not directory:
        return None
    if not Path(directory).is_dir():
        raise InputError(f"HEXP_DATA must be a directory, got {directory!r}.")
    path = Path(directory, name, f"{split}.parquet")
    return path if path.exists() else None


def load_data(name: str, split: str, *, fallback: bool = False) -> DataSplit:
    """Load a split of a public data set or of a generated corpus.

    Args:
        name: A key of `SOURCES`, or ``demo-reviews``, ``demo-headlines`` or ``demo-pairs``.
        split: The split's name on the Hugging Face hub, such as ``train`` or ``validation``.
        fallback: If the data set is unavailable, warn and return a generated corpus under its own name.

    Returns:
        The texts and their class names. Rows without a label are omitted.

    Raises:
        InputError: If `name` or `split` is unknown, or the data set is unavailable and `fallback` is false.
    """
    check_choice("data set", name, [*SOURCES, *demo.GENERATORS])
    if name in demo.GENERATORS:
        return _generate_split(name, split)
    if path := find_local_file(name, split):
        return _read_split(path, name, split, origin="HEXP_DATA")
    if path := _download_split(name, split):
        return _read_split(path, name, split, origin="hub")
    source = SOURCES[name]
    problem = f"{source.display_name} is not in HEXP_DATA, and the Hugging Face hub does not serve it here"
    if not fallback:
        raise InputError(
            f"{problem}. Set HEXP_DATA to a directory that has {name}/{split}.parquet, "
            f"with the columns {[*source.columns, 'label']}."
        )
    generated = _generate_split(source.fallback, split)
    _warn_once(f"{problem}. Using the generated corpus {source.fallback} instead.")
    return generated


def _download_split(name: str, split: str) -> Path | None:
    """Return the cached Parquet file of a split, downloading it first if the hub is reachable."""
    cache_directory = os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")
    path = Path(cache_directory, "hexp", name, f"{split}.parquet")
    hub_path = SOURCES[name].hub_path
    if not path.exists() and hub_path and _is_on_hub(hub_path[0]):
        import datasets

        with (
            wrap_parse_errors(f"Cannot download the split {split!r} of {name}"),
            write_atomically(path) as temporary_path,
        ):
            datasets.load_dataset(*hub_path, split=split).to_parquet(temporary_path)
    return path if path.exists() else None


@cache
def _is_hub_reachable() -> bool:
    return hub.get_hub_status() is not None


def _is_on_hub(repository: str) -> bool:
    return _is_hub_reachable() and hub.get_hub_status(f"api/datasets/{repository}") == HTTPStatus.OK


def _clean_text(text: str, source: DatasetSource) -> str:
    for markup, replacement in source.replacements:
        text = text.replace(markup, replacement)
    return " ".join(text.split())


@cache
def _read_split(path: Path, name: str, split: str, origin: str) -> DataSplit:
    import pyarrow.parquet

    source = SOURCES[name]
    columns = [*source.columns, "label"]
    with wrap_parse_errors(f"{path} must be a Parquet file with the columns {columns}"):
        table = pyarrow.parquet.read_table(path, columns=columns).to_pydict()
    data = DataSplit(name, split, texts=[], labels=[], origin=origin)
    for *raw_segments, label in zip(*(table[column] for column in columns)):
        segments = [_clean_text(segment, source) for segment in raw_segments]
        if label >= 0 and all(segments):
            data.texts.append(join_segments(segments))
            data.labels.append(source.classes[label])
    return data


@cache
def _generate_split(name: str, split: str) -> DataSplit:
    label_by_text = demo.generate_split(name, split)
    return DataSplit(name, split, list(label_by_text), list(label_by_text.values()), origin="generated")


@cache
def _warn_once(message: str) -> None:
    warn_user(message, DemoDataWarning)
