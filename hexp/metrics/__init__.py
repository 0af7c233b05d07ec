"""Metrics for explanations: faithfulness to the model, agreement with human rationales, and confidence intervals."""

from hexp.metrics.bootstrap import summarize
from hexp.metrics.evaluation import evaluate

__all__ = ["evaluate", "summarize"]
