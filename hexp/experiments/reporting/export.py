"""Every table by name: as a DataFrame, as Markdown, as a figure, and as files."""

import io
import os
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import pandas as pd

from hexp.errors import InputError, check_choice
from hexp.experiments.definitions import babiker2023_tables, ju2023_tables
from hexp.experiments.definitions.benchmarks import tables as benchmark_tables
from hexp.experiments.definitions.examples import EXAMPLE_FIGURES, ExampleFigure, get_examples_path, read_examples
from hexp.experiments.reporting import typesetting
from hexp.experiments.reporting.claims import EQUIVALENCE_MARGIN, LOG_ODDS_MARGIN, Claim, Verdict, evaluate_claim
from hexp.experiments.reporting.metadata import get_metric_info
from hexp.experiments.reporting.tables import Report
from hexp.experiments.reporting.typesetting import Grid, Markdown, join_paragraphs
from hexp.experiments.result_store import Results
from hexp.storage import write_atomically
from hexp.views.style import Picture, apply_style

TABLES_BY_SECTION = {
    "ju2023": ju2023_tables.TABLES,
    "babiker2023": babiker2023_tables.TABLES,
    "hexp": benchmark_tables.TABLES,
}
"""The tables of each section of the gallery. The key is the section's directory."""
TABLES = {name: spec for tables in TABLES_BY_SECTION.values() for name, spec in tables.items()}

_SECTION_HEADINGS = {"ju2023": "Ju et al. 2023", "babiker2023": "Babiker et al. 2023", "hexp": "hexp's own results"}
_GALLERY_PREFIX = "# Figures\n\n`hexp figures`"
_COMPARISON_VERDICTS = {Verdict.REPRODUCED: "better", Verdict.SMALLER: "better", Verdict.REVERSED: "worse"}


@lru_cache(maxsize=len(TABLES))
def get_report(results: Results, name: str) -> Report:
    """Return the table `name` applied to `results`. It is cached, since its intervals take seconds to compute."""
    check_choice("table", name, TABLES)
    return Report(TABLES[name], results)


def means(results: Results, name: str) -> pd.DataFrame:
    """Return the numbers of a table.

    Args:
        results: From `reproduce`, `committed_results` or `Results.read`.
        name: The table's file name in ``figures/``, such as ``ju-table-1``.

    Returns:
        A row for each ``data``, ``network``, ``block``, ``method`` and ``metric``: the ``mean`` over ``n`` texts, its
        95% interval from ``low`` to ``high``, the ``published`` value, and whether we ``added`` the method. Methods
        in one block have the same texts, and block 0 has the most. A table that does not consist of means, such as
        ``provenance``, is returned as it is displayed.

    Raises:
        InputError: If `name` is unknown.
    """
    report = get_report(results, name)
    return report.spec.build_listing(results) if report.spec.build_listing else report.means.copy()


def build_grids(report: Report, details: bool = False) -> list[Grid]:
    """Return the headline form of a table, or with `details` all its forms."""
    if report.spec.build_listing is not None:
        listing = report.spec.build_listing(report.results)
        return [typesetting.build_listing_grid(listing)] if len(listing) else []
    grids = [grid for layout in report.spec.layouts for grid in typesetting.build_layout_grids(report, layout)]
    grids.sort(key=lambda grid: -grid.method_count)  # An unfinished setting comes after a complete one.
    if details or not grids:
        return [*grids, *typesetting.build_detailed_grids(report)]
    first_by_heading: dict[str, Grid] = {}
    for grid in grids:
        first_by_heading.setdefault(grid.heading, grid)
    return list(first_by_heading.values())[: report.spec.headline_grid_count]


def _describe_staleness(report: Report) -> str:
    methods = report.find_outdated_methods()
    return f"The rows of {' and '.join(methods)} come from an earlier version of the method." if methods else ""


def _write_caption(report: Report, grids: Sequence[Grid]) -> str:
    """Return the spec's caption, followed by a key to the notation that `grids` use."""
    if not grids:
        return f"{report.spec.caption} Not run."
    sentences = [report.spec.caption]
    if report.spec.build_listing is None:
        cells = [cell for grid in grids for row in grid.rows for cell in row]
        if report.means.empty:
            sentences.append("Not run: these are only the published values.")
        if report.means["published"].notna().any():
            sentences.append("Values in parentheses are published, on the paper's own model and texts.")
        if any("[" in cell for cell in cells):
            sentences.append("Brackets hold 95% bootstrap intervals over texts.")
        if any(typesetting.EXTRA_ROW_MARK in cell for cell in cells):
            sentences.append(f"{typesetting.EXTRA_ROW_MARK} marks a row that the paper lacks.")
        sentences.append(_describe_staleness(report))
    if report.results.preset != "standard":
        sentences.append(f"This is the {report.results.preset} preset.")
    return " ".join(filter(None, sentences))


def table(results: Results, name: str, *, details: bool = False) -> Markdown:
    """Return a table as Markdown. One that reproduces a published table has its rows and columns.

    Args:
        results: As in `means`.
        name: As in `means`.
        details: Add every method and metric that the table has, with intervals.

    Raises:
        InputError: If `name` is unknown.
    """
    report = get_report(results, name)
    grids = build_grids(report, details)
    body = [grid.to_markdown() for grid in grids]
    return Markdown(join_paragraphs(f"### {report.spec.title}", _write_caption(report, grids), *body) + "\n")


def _has_figure(report: Report) -> bool:
    return report.spec.plot is not None and not report.means.empty


def figure(results: Results, name: str) -> Picture | Markdown:
    """Return a table's matplotlib figure, or the table itself if it has no figure or no rows.

    Args:
        results: As in `means`.
        name: As in `means`.

    Raises:
        InputError: If `name` is unknown.
    """
    report = get_report(results, name)
    if report.spec.plot is None or not _has_figure(report):
        return table(results, name)
    title = report.spec.title if results.preset == "standard" else f"{report.spec.title} ({results.preset} preset)"
    with apply_style():
        picture = report.spec.plot(report)
        picture.suptitle(f"{title}\n{_describe_staleness(report)}".strip(), x=0.01, ha="left", size=11, wrap=True)
    return picture


def claims(results: Results, name: str | None = None, *, details: bool | None = None) -> Markdown:
    """Return published claims with their verdicts.

    Args:
        results: As in `means`.
        name: A table, or the paper ``ju2023`` or ``babiker2023``. By default both papers.
        details: List every setting, and not only a claim's pooled verdict, and both roundings of k. By default
            only if `name` is None.

    Raises:
        InputError: If `name` is unknown.
    """
    if name is not None:
        check_choice("table", name, [*TABLES, *TABLES_BY_SECTION])
    names = TABLES if name is None else TABLES_BY_SECTION.get(name, [name])
    reports = [get_report(results, table_name) for table_name in names if TABLES[table_name].claims]
    if not reports:
        return Markdown(f"`{name}` tests no published claim, so it has no verdict.")
    body = typesetting.build_claim_grid(reports, name is None if details is None else details).to_markdown()
    if name is not None:
        return Markdown(body)
    note = (
        f"The {results.preset} preset. Each difference is paired, has its 95% interval over distinct texts, and is "
        "positive if it favours the claim. Ours is from our strongest version of the baselines, and the published "
        f"one is from the paper's strongest. The equivalence margin is {EQUIVALENCE_MARGIN}, or {LOG_ODDS_MARGIN} "
        "in log-odds."
    )
    return Markdown(join_paragraphs("## Claim by claim", note, body) + "\n")


def compare_methods(
    results: Results, method: str, baselines: str | Sequence[str] | None = None, *, name: str = "ju-table-1"
) -> Markdown:
    """Judge any method against others on the texts that they share, by the rules for published claims.

    Args:
        results: As in `means`.
        method: A method's key, such as a key of `reproduce`'s `extra`.
        baselines: The keys of the methods to compare it with, one at a time. By default the table's own.
        name: The table whose rows and first metric to use. The positive control is that of its claims for
            Babiker et al.'s tables, and otherwise HE-LOO's advantage over LOO.

    Returns:
        A row for each baseline and setting, with the paired difference, which is positive if `method` is better,
        and one of the verdicts ``better``, ``no difference``, ``worse`` and ``inconclusive``.

    Raises:
        InputError: If `name` is unknown, a method has no rows in it, or the methods share no texts.
    """
    report = get_report(results, name)
    values = report.values[report.values["metric"].isin(report.spec.metrics)]
    available_methods = list(values["method"].unique())
    if baselines is None:
        baselines = [key for key in report.spec.methods if key != method and key in available_methods]
    baselines = [baselines] if isinstance(baselines, str) else baselines
    for key in (method, *baselines):
        check_choice("method", key, available_methods)

    method_metrics = set(values.loc[values["method"] == method, "metric"])
    metric = next(metric for metric in report.spec.metrics if metric in method_metrics)
    is_sffa_table = name in babiker2023_tables.TABLES and bool(report.spec.claims)
    control = report.spec.claims[0].control if is_sffa_table else ju2023_tables.POSITIVE_CONTROL
    rows = []
    for baseline in baselines:
        claim = Claim(text="", metrics=(metric,), method=method, baselines=(baseline,), control=control)
        for evaluation in evaluate_claim(claim, metric, report.values):
            difference = typesetting.format_interval(evaluation.difference)
            verdict = typesetting.format_verdict(evaluation, _COMPARISON_VERDICTS)
            labels = [report.get_method_name(baseline), typesetting.describe_setting(evaluation)]
            rows.append([*labels, difference, f"{evaluation.difference.n:,}", verdict])
    if not rows:
        raise InputError(f"The method {method!r} shares no texts with `baselines`={list(baselines)!r} in {name}.")
    header = ["Baseline", "Setting", f"Difference in {get_metric_info(metric).display_name}", "Texts", "Verdict"]
    return Markdown(Grid([header, *rows], f"{report.get_method_name(method)} against each baseline").to_markdown())


def _render_files(results: Results, name: str) -> dict[str, bytes]:
    """Return the contents of a table's files, by suffix."""
    report = get_report(results, name)
    contents = {"md": table(results, name, details=True).encode()}
    if grids := build_grids(report):
        caption = f"{report.spec.title}. {_write_caption(report, grids)}"
        contents["tex"] = "\n".join(grid.to_latex(caption) for grid in grids).encode()
        contents["csv"] = means(results, name).to_csv(index=False, float_format="%.5g").encode()
    if _has_figure(report) and isinstance(picture := figure(results, name), Picture):
        contents |= _render_picture(picture)
    return contents


def _render_picture(picture: Picture) -> dict[str, bytes]:
    png = picture.to_png()
    picture.set_layout_engine("none")  # Reuse the PNG's layout, which takes most of the time.
    buffer = io.BytesIO()
    picture.savefig(buffer, format="pdf", metadata={"CreationDate": None})
    return {"png": png, "pdf": buffer.getvalue()}


def _select_example_figures(results: Results, section: str) -> dict[str, ExampleFigure]:
    """Return the example figures of `section`. They belong to the standard preset's gallery, and need a checkout."""
    if results.preset != "standard" or not get_examples_path().exists():
        return {}
    return {name: spec for name, spec in EXAMPLE_FIGURES.items() if spec.section == section}


def render_gallery(results: Results) -> str:
    """Return the gallery's page: each table in the paper's form or as a figure, with its caption and command."""
    paragraphs = [
        f"{_GALLERY_PREFIX} draws all of these from the rows in `data/`: each table as Markdown, LaTeX and CSV, and "
        "each figure as PNG and PDF. A heading links to all of its numbers, with intervals. The command under it "
        "computes its rows. [Claim by claim](claims.md) has every verdict. The figures of single examples are drawn "
        "from `examples.json`, which `python scripts/explain_paper_examples.py` computes. The LaTeX needs the "
        "packages `booktabs` and `graphicx`."
    ]
    for section, specs in TABLES_BY_SECTION.items():
        paragraphs.append(f"## {_SECTION_HEADINGS[section]}")
        for name, spec in specs.items():
            report = get_report(results, name)
            paragraphs.append(f"### [{spec.title}]({section}/{name}.md)")
            if spec.layouts:
                grids = build_grids(report)
                paragraphs += [_write_caption(report, grids), *(grid.to_markdown() for grid in grids)]
            else:
                paragraphs.append(spec.caption)
            if _has_figure(report):
                paragraphs.append(f"![{spec.title}]({section}/{name}.png)")
            if spec.experiments:
                paragraphs.append(f"`hexp reproduce {' '.join(spec.experiments)} --preset {results.preset}`")
        for name, example in _select_example_figures(results, section).items():
            paragraphs += [f"### {example.title}", example.caption, f"![{example.title}]({section}/{name}.png)"]
    return join_paragraphs(*paragraphs) + "\n"


def write_all(results: Results, folder: str | os.PathLike[str]) -> list[Path]:
    """Write the claims, the gallery, and every table and figure.

    Args:
        results: As in `means`.
        folder: The output directory. If it has another ``README.md``, the gallery is written to ``index.md``.

    Returns:
        The paths of the files, with the claims first.

    Raises:
        InputError: If `folder` holds the committed figures and `results` are not of the standard preset.
    """
    directory = Path(folder)
    if (directory / "data").is_dir() and results.preset != "standard":
        raise InputError(
            f"{directory} holds the standard preset's figures. Write the {results.preset} ones to another directory."
        )
    gallery_path = directory / "README.md"
    if gallery_path.exists() and not gallery_path.read_bytes().startswith(_GALLERY_PREFIX.encode()):
        gallery_path = directory / "index.md"
    contents = {directory / "claims.md": claims(results).encode(), gallery_path: render_gallery(results).encode()}
    for section, specs in TABLES_BY_SECTION.items():
        for name in specs:
            for suffix, content in _render_files(results, name).items():
                contents[directory / section / f"{name}.{suffix}"] = content
        for name, example in _select_example_figures(results, section).items():
            with apply_style():
                files = _render_picture(example.draw(read_examples()))
            contents |= {directory / section / f"{name}.{suffix}": content for suffix, content in files.items()}
    for path, content in contents.items():
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)
    return list(contents)
