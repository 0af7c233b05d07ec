"""Classifiers. Each pairs an encoding, which builds the model's inputs, with a back end, which runs them."""

from hexp.models.classifier import Classifier
from hexp.models.loaders.dispatch import load

__all__ = ["Classifier", "load"]
