"""Planted structure, and how often HE-fast finds it.

Synthetic texts of 40 words, in which four stronger words act alone. A trial counts if the planted words are exactly a
node of the tree, or exactly a reason. With nothing planted, it counts if no reason is a group. In the last two rows,
two words decide among 900, and they must be the top two and the only reasons. Every row has the default budget.
"""

from benchmark.timing import Rows
from hexp.experiments import planted
from hexp.methods.he_fast.explainer import MAX_DEFAULT_CALLS

TRIAL_COUNT = 20
FIRST_SEED = 70_000
"""Far from the seeds that the tests use, which are seen while the method is worked on."""


def generate_rows() -> Rows:
    yield "Structure", "Adds up in", "A node", "A reason", "Calls", "Trials"
    for row in planted.recovery(["he-fast"], trials=TRIAL_COUNT, first_seed=FIRST_SEED).itertuples(index=False):
        yield row[0], row[1], f"{row.found:.0%}", f"{row.reason:.0%}", f"{row.calls:.0f}", row.trials
    for structure in ("both needed", "either suffices"):
        recovery_rate = planted.measure_long_text_recovery(
            structure, trials=TRIAL_COUNT, budget=MAX_DEFAULT_CALLS, first_seed=FIRST_SEED
        )
        yield f"{structure}, among 900", "probability", "", f"{recovery_rate:.0%}", MAX_DEFAULT_CALLS, TRIAL_COUNT
