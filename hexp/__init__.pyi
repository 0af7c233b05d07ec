from . import sheets as sheets
from .analysis.diff import diff as diff
from .analysis.drivers import drivers as drivers
from .analysis.phrases import measure_phrase as measure_phrase
from .analysis.tables import table as table
from .errors import InputError as InputError
from .explanation import Explanation as Explanation
from .explanation import Group as Group
from .methods import explain as explain
from .metrics import evaluate as evaluate
from .metrics import summarize as summarize
from .models import load as load
from .reasons import Reason as Reason
from .runs import compare as compare
from .runs import explain_many as explain_many
from .runs import read as read
from .tabular import read_texts as read_texts
from .text import Pair as Pair
from .training import train as train
from .views.browser import browse as browse
from .views.html import to_html as to_html
from .views.plots import plot as plot
from .views.report import report as report

__version__: str
