"""Reading users' files of texts: CSV, TSV, xlsx, JSON, JSON Lines, Parquet and plain text."""

from hexp.tabular.texts import Texts, read_texts

__all__ = ["Texts", "read_texts"]
