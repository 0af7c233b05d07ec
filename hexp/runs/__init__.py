"""Explaining many texts: a resumable runner, local or on Dask, and the directories that it saves to."""

from hexp.runs.api import FailedRows, compare, explain_many
from hexp.runs.run_directory import read

__all__ = ["FailedRows", "compare", "explain_many", "read"]
