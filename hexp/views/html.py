"""`hexp.to_html`, and the loading of the templates, style sheet and scripts in ``web/``."""

import re
from functools import cache
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined

from hexp.errors import InputError
from hexp.explanation import Explanation
from hexp.summary import describe_scale, format_count, format_effect, format_headline
from hexp.text import replace_invalid_xml_characters
from hexp.views import view_model
from hexp.views.style import get_colors

_SHARED_MODULES = ("dom", "filters", "list", "overview", "tree", "panel", "picture", "whatif", "app")
"""The front end's modules, each after those that it imports."""
_MODULE_SYNTAX = re.compile(r"^import [^;]*;\n|^export (?!default)", re.MULTILINE)


def read_asset(filename: str) -> str:
    """Return the content of a file in ``web/``."""
    return files("hexp.views").joinpath("web", filename).read_text(encoding="utf-8")


def bundle_script(entry_module: str) -> str:
    """Concatenate the front end into one module, because neither a widget nor a single page can import files."""
    source = "\n".join(read_asset(f"{module}.js") for module in (*_SHARED_MODULES, entry_module))
    return _MODULE_SYNTAX.sub("", source)


@cache
def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("hexp.views", "web"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=StrictUndefined,
    )
    environment.globals.update(format_count=format_count, format_effect=format_effect, get_colors=get_colors)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def render_template(filename: str, **variables: object) -> str:
    """Render a template in ``web/``, with `variables` escaped."""
    return replace_invalid_xml_characters(_create_environment().get_template(filename).render(variables))


def to_html(explanation: Explanation) -> str:
    """Render the reasons as an HTML fragment that needs no script, style sheet or network.

    Args:
        explanation: The explanation.

    Returns:
        ASCII markup with inline styles, and without ids or links.

    Raises:
        InputError: `explanation` is not one explanation.
    """
    if not isinstance(explanation, Explanation):
        raise InputError(f"`to_html` takes one explanation, got a {type(explanation).__name__}.")
    bars = view_model.build_bars(explanation)
    axis_start, axis_length = view_model.compute_axis_range(bars)
    markup = render_template(
        "fragment.html",
        headline=format_headline(explanation),
        metadata=view_model.format_metadata(explanation),
        legend=view_model.build_legend(explanation),
        segments=view_model.split_segments(explanation),
        segment_names=view_model.SEGMENT_NAMES,
        seen=set(range(len(explanation.words))) - set(explanation.truncated),
        bars=bars,
        bars_by_position=view_model.map_positions_to_bars(bars),
        axis_start=axis_start,
        axis_length=axis_length,
        scale=describe_scale(explanation),
        notes=view_model.list_notes(explanation),
    )
    return markup.encode("ascii", "xmlcharrefreplace").decode()
