"""Training classifiers, plain or with SFFA's embedding loss."""

from hexp.training.api import train

__all__ = ["train"]
