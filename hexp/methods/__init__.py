"""The explanation methods. `registry` lists them, and `explainer` runs one on a text."""

from hexp.methods.explainer import explain
from hexp.methods.registry import DEFAULT_METHOD, METHODS
from hexp.models.classifier import UnseenWords

__all__ = ["DEFAULT_METHOD", "METHODS", "UnseenWords", "explain"]
