"""The style of every picture: colours that colour-blind readers can distinguish, fonts, and saving."""

import io
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple, override

import matplotlib as mpl
import matplotlib.style
from matplotlib import font_manager
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.rcsetup import cycler
from matplotlib.textpath import text_to_path

from hexp.errors import warn_user
from hexp.text import replace_invalid_xml_characters

PALETTE = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000", "#8c8c8c"]
"""Okabe and Ito's categorical colours."""
FOREGROUND = "#1a1a1a"
MUTED = "#6b6b6b"
NEUTRAL = "#bdbdbd"
FAINT = "#e6e6e6"
BASE_FONT = "DejaVu Sans"
POINTS_PER_INCH = 72
SCREEN_DPI = 110

_DIVERGING_COLORMAP = mpl.colormaps["RdBu"]
_COLORMAP_HALF_RANGE = 0.42
"""The colormap's darkest ends are not used."""
_WHITE_TEXT_INTENSITY = 0.76
_REGULAR_WEIGHT = 400
_RC_PARAMS: dict[Any, object] = {
    "text.parse_math": False,
    "text.hinting": "no_hinting",  # Words are positioned by their unhinted widths.
    "text.usetex": False,
    "font.family": [BASE_FONT],
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.prop_cycle": cycler(color=PALETTE),
    "grid.color": FAINT,
    "legend.frameon": False,
    "savefig.dpi": 150,
    "svg.hashsalt": "hexp",
    "pdf.fonttype": 42,
}


@contextmanager
def apply_style() -> Iterator[None]:
    """Apply the package's style on white, whatever the user's theme is.

    Matplotlib's warning for each missing glyph is suppressed, because `find_font_families` warns once.
    """
    with matplotlib.style.context(["default", _RC_PARAMS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Glyph \d+ .*missing from font|Matplotlib currently does not support")
        yield


class Picture(Figure):
    """A figure that displays in a notebook without pyplot, and saves in the package's style."""

    @override
    def savefig(self, fname: str | os.PathLike[str] | IO[Any], **options: Any) -> None:
        if isinstance(fname, str | os.PathLike):
            Path(fname).parent.mkdir(parents=True, exist_ok=True)
        with apply_style():
            super().savefig(fname, **options)

    def to_png(self) -> bytes:
        """Render the figure at screen resolution."""
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=SCREEN_DPI, metadata={"Software": None})
        return buffer.getvalue()

    _repr_png_ = to_png


class Colors(NamedTuple):
    """A background, and a text colour that is legible on it."""

    background: str
    text: str


def get_colors(intensity: float) -> Colors:
    """Return the colours for an `intensity` in [-1, 1]: red against the target class, and blue toward it."""
    background = to_hex(_DIVERGING_COLORMAP(0.5 + _COLORMAP_HALF_RANGE * intensity))
    return Colors(background, "#ffffff" if abs(intensity) > _WHITE_TEXT_INTENSITY else FOREGROUND)


def sanitize_text(text: str) -> str:
    """Return `text` on one line, without the characters that SVG cannot hold."""
    return replace_invalid_xml_characters(" ".join(text.split()))


@lru_cache(maxsize=10_000)
def _measure_advance(text: str, families: tuple[str, ...]) -> float:
    """Return the advance width of `text` in ems. Matplotlib measures ink, so `text` is put between two bars."""
    font = font_manager.FontProperties(family=list(families), size=1)
    with_text, without_text = (
        text_to_path.get_text_width_height_descent(probe, font, ismath=False)[0] for probe in (f"|{text}|", "||")
    )
    return with_text - without_text


class Canvas:
    """A figure with axes that are measured in inches from the top left margin, for laying out text by hand.

    Text can be measured at once. It can be drawn after `create_figure`.
    """

    def __init__(self, text: str) -> None:
        """Select fonts that have every character of `text`."""
        self.families = find_font_families(text)

    def measure_text(self, text: str, size: float) -> float:
        """Return the width in inches of `text` at `size` points."""
        return _measure_advance(replace_invalid_xml_characters(text), tuple(self.families)) * size / POINTS_PER_INCH

    def create_figure(self, width: float, height: float, left_margin: float) -> Picture:
        """Create the figure, in which x = 0 lies `left_margin` inches from the left edge."""
        self.figure = Picture(figsize=(width, height))
        self.axes = self.figure.add_axes((0, 0, 1, 1), xlim=(-left_margin, width - left_margin), ylim=(height, 0))
        self.axes.set_axis_off()
        return self.figure

    def draw_text(self, x: float, y: float, text: str, size: float, color: str = FOREGROUND, **options: Any) -> None:
        """Draw one line that is vertically centred on `y`. `options` are those of `Axes.text`."""
        text = sanitize_text(text)
        self.axes.text(x, y, text, family=self.families, size=size, color=color, va="center_baseline", **options)

    def draw_line(self, xs: Sequence[float], ys: Sequence[float], color: str, width: float, **options: Any) -> None:
        """Draw a polyline that is `width` points wide. `options` are those of `Axes.plot`."""
        self.axes.plot(xs, ys, color=color, linewidth=width, **options)


@cache
def _read_code_points(font_path: str) -> frozenset[int]:
    """Return the characters of a font, or none if matplotlib cannot draw it."""
    try:
        font = FT2Font(font_path)
    except OSError, RuntimeError:
        return frozenset()
    return frozenset(font.get_charmap() if font.scalable and "Color" not in font.family_name else ())


def _needs_glyph(character: str) -> bool:
    is_variation_selector = "\ufe00" <= character <= "\ufe0f"
    return character.isprintable() and not character.isspace() and not is_variation_selector


def find_font_families(text: str) -> list[str]:
    """Return installed font families that together have the glyphs of `text`, and warn once if some are missing."""
    families = [BASE_FONT]
    missing = {ord(character) for character in text if _needs_glyph(character)}
    missing -= _read_code_points(font_manager.findfont(BASE_FONT))
    for font in sorted(font_manager.fontManager.ttflist, key=lambda font: ("Sans" not in font.name, font.name)):
        is_regular = font.style == "normal" and font.weight == _REGULAR_WEIGHT and "Last Resort" not in font.name
        if missing and is_regular and missing & _read_code_points(font.fname):
            families.append(font.name)
            missing -= _read_code_points(font.fname)
    if missing:
        warn_user(
            f"No installed font has {''.join(map(chr, sorted(missing)))[:10]!r}, so the picture shows boxes. Install "
            "one that does (such as Noto Sans CJK or Noto Emoji) and delete matplotlib's font cache, or use "
            "hexp.to_html."
        )
    return families
