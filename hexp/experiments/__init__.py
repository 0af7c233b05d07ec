"""The papers' experiments, their data sets and their results. Only the command line imports this package."""

from hexp.experiments.datasets import load_data
from hexp.experiments.definitions.babiker2023 import study_explanations, trained_model
from hexp.experiments.reporting.export import claims, compare_methods, figure, means, table, write_all
from hexp.experiments.result_store import Results, committed_folder, committed_results, runs_folder
from hexp.experiments.runner import reproduce
from hexp.experiments.specs import BERT_MODEL, NLI_MODEL, SST2_MODEL, get_preset
from hexp.experiments.stored_explanations import load_explanations
from hexp.experiments.verification import verify_results

__all__ = [
    "BERT_MODEL",
    "NLI_MODEL",
    "SST2_MODEL",
    "Results",
    "claims",
    "committed_folder",
    "committed_results",
    "compare_methods",
    "figure",
    "get_preset",
    "load_data",
    "load_explanations",
    "means",
    "reproduce",
    "runs_folder",
    "study_explanations",
    "table",
    "trained_model",
    "verify_results",
    "write_all",
]
