"""The reasons as text for a terminal."""

from hexp.explanation import Explanation
from hexp.summary import describe_scale, format_headline
from hexp.views import view_model

CHART_COLUMNS = 30
VALUE_COLUMNS = 7


def format_for_terminal(explanation: Explanation) -> str:
    """Return the text with its reasons in brackets, above the waterfall. Control characters become spaces."""
    bars = view_model.build_bars(explanation)
    bars_by_position = view_model.map_positions_to_bars(bars)
    lines = [format_headline(explanation), view_model.format_metadata(explanation), ""]
    for pieces in view_model.split_segments(explanation):
        marked_pieces = [
            f"[{text}]{bars_by_position[position].number}" if position in bars_by_position else text
            for text, position in pieces
        ]
        lines.append("".join(marked_pieces))
    lines.append("")
    axis_start, axis_length = view_model.compute_axis_range(bars)
    for bar in bars:
        indent = round((min(bar.start, bar.end) - axis_start) / axis_length * CHART_COLUMNS)
        width = round(abs(bar.end - bar.start) / axis_length * CHART_COLUMNS)
        sign = "+" if bar.end > bar.start else "-"
        chart = " " * indent + (sign * width or "|")
        note = f" ({bar.note})" if bar.note else ""
        lines.append(f"{bar.value:>{VALUE_COLUMNS}} {chart:{CHART_COLUMNS + 1}} {bar.number or ' '} {bar.label}{note}")
    lines += [f"{'':{VALUE_COLUMNS}} {describe_scale(explanation)}", "", *view_model.list_notes(explanation)]
    return "\n".join(map(_blank_unprintable_characters, lines)).rstrip()


def _blank_unprintable_characters(line: str) -> str:
    return "".join(character if character.isprintable() else " " for character in line)
