"""Encodings, which turn a masked text into model inputs: strings or token ids."""
