"""HE-fast: word effects with standard errors, a tree of interactions and counterfactuals, in at most 300 model calls.

It explains v(S), the target's log-odds (or its raw output) with only the players in S kept. A player is a word or, in
a text that is too long for the budget, a span of words.

After evaluating each player removed and alone, it works in rounds. A round fits a Gaussian process to v (`surrogate`,
`kernel`), and evaluates three types of mask:

- those that reduce the uncertainty of the effects and interactions most;
- those with the highest expected improvement, to find counterfactuals (`search`);
- those that measure a pair's synergy, to decide which words form one reason (`groups`).

In a long text, the spans that matter most are first split (`spans`). At the end, the players are merged by their
interactions, and the removal of each node is evaluated (`tree`). A long text then gets a search for a smaller flip,
among single words (`word_search`). `explainer` divides the budget, and ``docs/methods.md`` has the equations. No text
of a reported result was used to tune the constants.
"""

from hexp.methods.he_fast.explainer import estimate_he_fast_calls, explain_he_fast

__all__ = ["estimate_he_fast_calls", "explain_he_fast"]
