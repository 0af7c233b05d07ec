"""Human evaluation: exporting blind rating sheets, and scoring the returned ones."""

from hexp.sheets.coherence import Ratings, score
from hexp.sheets.study import export

__all__ = ["Ratings", "export", "score"]
