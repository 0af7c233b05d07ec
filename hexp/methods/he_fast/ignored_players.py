"""The players that a model does not read at all, such as stop words. Their effect is exactly 0.

Both functions take the evaluated masks, of shape (rows, players), and v for each.
"""

import numpy as np

from hexp.methods.he_fast.evaluations import FULL_ROW

_MAX_Z_SCORE = 4
_MAX_Z_SCORE_WITH_REDUNDANCY = 1


def find_inert_players(kept: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return whether removing each player alone leaves v unchanged. Such a player is either ignored or redundant."""
    is_single_removal = (~kept).sum(axis=1) == 1
    return (~kept[is_single_removal & (values == values[FULL_ROW])]).any(axis=0)


def find_ignored_players(
    kept: np.ndarray, values: np.ndarray, effects: np.ndarray, variances: np.ndarray
) -> np.ndarray:
    """Return whether each player is inert, and has an estimate in `effects` that is small beside its standard error.

    If two masks differ only in inert players and have different values, then some of those players are redundant, as
    the repetitions of a keyword are. The limit on the estimate is then much lower.
    """
    is_inert = find_inert_players(kept, values)
    if not is_inert.any():
        return is_inert
    _, first_rows, group_indices = np.unique(kept & ~is_inert, axis=0, return_index=True, return_inverse=True)
    has_redundancy = not np.allclose(values, values[first_rows][group_indices], rtol=0, atol=1e-6 * np.ptp(values))
    max_z_score = _MAX_Z_SCORE_WITH_REDUNDANCY if has_redundancy else _MAX_Z_SCORE
    return is_inert & (effects**2 < max_z_score**2 * variances)
