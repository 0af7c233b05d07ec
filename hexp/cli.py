"""The command line: ``hexp explain``, ``hexp reproduce``, ``hexp verify`` and ``hexp figures``."""

import argparse
import io
import logging
import os
import pkgutil
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any

import hexp
from hexp.errors import InputError, import_optional_dependency
from hexp.methods import DEFAULT_METHOD, METHODS
from hexp.models.classifier import Classifier
from hexp.storage import write_csv
from hexp.text import escape_control_characters

if TYPE_CHECKING:
    from distributed import Client

    from hexp.runs.run_directory import Run

GROUPS_FILENAME = "groups.csv"
REPORT_FILENAME = "report.html"

_GROUP_COLUMNS = [
    *("id", "predicted", "gold", "target", "probability", "rank", "group", "positions"),
    *("score", "interaction", "effect", "synergy", "unseen"),
]
_GROUPS_PER_TEXT = 3
_GROUP_DECIMALS = 6
_MAX_PRINTED_FAILURES = 20
_OBJECT_REFERENCE = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")

_LOAD_OPTIONS = ("device", "precision", "task", "labels", "output", "template", "windows", "revision", "allow_pickle")
_EXPLAIN_OPTIONS = (
    "target",
    "versus",
    "mask",
    "replacement",
    "fixed",
    "unit",
    "seed",
    "budget",
    "samples",
    "max_calls",
)
_FILE_OPTIONS = (
    *("out", "text_column", "label_column", "id_column", "sheet", "encoding", "delimiter", "header"),
    *("only", "total_calls", "scheduler", "worker_device"),
)


class ExitStatus(IntEnum):
    """The command's exit status."""

    SUCCESS = 0
    FAILURE = 1
    INVALID_INPUT = 2
    INCOMPLETE = 3
    INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command.

    Args:
        argv: The arguments after the program's name. The default is ``sys.argv[1:]``.

    Returns:
        An `ExitStatus`.
    """
    arguments = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # The console's encoding may lack some of a text's characters.
        sys.stdout.reconfigure(errors="replace")
    if arguments.verbose:
        logging.basicConfig(format="%(name)s: %(message)s")
        logging.getLogger("hexp").setLevel(logging.DEBUG)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _print_error(f"Warning: {message}")
        try:
            return arguments.handler(arguments)
        except (InputError, OSError) as error:
            _print_error(f"hexp: {error}")
            return ExitStatus.INVALID_INPUT
        except KeyboardInterrupt:
            _print_error("hexp: interrupted. Finished rows are saved, and the same command resumes.")
            return ExitStatus.INTERRUPTED


def build_parser() -> argparse.ArgumentParser:
    """Build the parser of every command. A parsed command's `handler` runs it."""
    parser = argparse.ArgumentParser(prog="hexp", description="Explain text classifiers as hierarchies of word groups.")
    parser.add_argument("--version", action="version", version=hexp.__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    commands = [
        ("explain", "explain a file of texts, or one text", _add_explain_arguments, _run_explain),
        ("reproduce", "run the papers' experiments", _add_reproduce_arguments, _run_reproduce),
        ("verify", "recompute a random sample of the committed rows", _add_verify_arguments, _run_verify),
        ("figures", "redraw every figure and table from saved results", _add_figures_arguments, _run_figures),
    ]
    for name, description, add_arguments, handler in commands:
        command = subparsers.add_parser(name, help=description, description=description, allow_abbrev=False)
        command.add_argument("--verbose", action="store_true", help="show the library's log messages")
        command.set_defaults(handler=handler)
        add_arguments(command)
    return parser


def _add_explain_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", metavar="MODEL", help="a Hugging Face hub name, a model's directory, or module:object")
    add("file", metavar="FILE", nargs="?", type=Path, help="CSV, TSV, xlsx, JSON, Parquet, or a text on each line")
    add("--text", nargs="+", help="one text, or the two of a pair, to explain in the terminal")
    add("--gold", action="append", help="with --text, its true class by name or index (repeat for several labels)")

    add = command.add_argument_group("with a FILE").add_argument
    add("--out", type=Path, metavar="DIRECTORY", help="where the run, groups.csv and report.html are written")
    add("--text-column", nargs="+", metavar="NAME", help="the text's column, or two for pairs (default: detected)")
    add("--label-column", metavar="NAME", help="a column of gold labels")
    add("--id-column", metavar="NAME", help="a column of ids (default: the row number)")
    add("--sheet", help="the sheet of a workbook")
    add("--encoding", help="the file's encoding (default: detected)")
    add("--delimiter", help="one character, or '' for a text on each line (default: detected)")
    add("--header", type=int, metavar="ROW", help="the header's row from 1, or 0 for none (default: detected)")
    add("--only", choices=["errors"], help="predict every row, and explain those that differ from their gold label")
    add("--total-calls", type=int, metavar="N", help="the maximum number of model calls for the whole file")
    _add_dask_arguments(command)

    add = command.add_argument_group("method").add_argument
    add("--method", default=DEFAULT_METHOD, choices=METHODS, metavar="NAME", help=f"one of {', '.join(METHODS)}")
    add("--target", help="the class to explain, by name or index, or gold (default: the prediction)")
    add("--versus", help="the class to contrast it with, by name or index, or gold or runner-up")
    add("--mask", help="del, pad, zero or pad-hidden (default: del for he-fast, and otherwise pad)")
    add("--replacement", help="a string to put in place of a removed word")
    add("--fixed", choices=["first", "second"], help="the text of each pair that is never masked")
    add("--unit", help="word, sentence or glued")
    add("--seed", type=int, help="the random seed (default: 0)")
    add("--budget", type=int, metavar="N", help="the maximum number of model calls for a text (he-fast, shap)")
    add("--samples", type=int, metavar="N", help="the number of samples for a text (lime, he-lime)")
    add("--max-calls", type=int, metavar="N", help="reject a text that would take more model calls")

    add = command.add_argument_group("model").add_argument
    add("--device", help="such as cpu or cuda:1 (default: a GPU, if there is one)")
    add("--precision", help="float32 (the default), or bfloat16 for speed on hardware that has it")
    add("--task", help="zero-shot or prompt, with --labels and --template")
    add("--labels", nargs="+", metavar="NAME", help="the class names")
    add("--output", help="single-label, multi-label or regression")
    add("--template", help="the hypothesis with {} for a label, or the prompt with {} for the text")
    add("--windows", help="mean or max: read a long text in overlapping windows")
    add("--revision", help="the branch, tag or commit of a model on the hub")
    add("--allow-pickle", action="store_true", default=None, help="unpickle files of a hub model that you trust")


def _add_dask_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("Dask").add_argument
    add("--scheduler", metavar="ADDRESS", help="a Dask scheduler to run on")
    add("--worker-device", metavar="DEVICE", help="where its workers put the model (default: a GPU, if there is one)")


def _add_reproduce_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("names", nargs="*", metavar="EXPERIMENT", help="experiments, settings or glob patterns (default: all)")
    add("--preset", help="quick, standard or paper (default: HEXP_PRESET, or quick)")
    add("--out", type=Path, metavar="DIRECTORY", help="default: figures/data for standard, otherwise runs/PRESET")
    add("--methods", nargs="+", metavar="NAME", help="only these rows of the tables; accuracy counts as one")
    add("--texts", type=int, metavar="N", help="run every method on the first N texts of each sample")
    add("--dry-run", action="store_true", help="list the experiments with their estimated cost, and stop")
    _add_dask_arguments(command)


def _add_verify_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--texts", type=int, metavar="N", help="the number of SST-2 sentences, and of MNLI pairs (default: 10)")
    add("--methods", nargs="+", metavar="NAME", help="default: loo, he-loo and its two ablations")
    add("--seed", type=int, help="seeds the choice of texts (default: 0)")
    add("--data", type=Path, metavar="DIRECTORY", dest="directory", help="the saved results (default: figures/data)")


def _add_figures_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--data", type=Path, metavar="DIRECTORY", help="the saved results (default: figures/data)")
    add("--out", type=Path, metavar="DIRECTORY", help="default: figures, or a directory inside --data")


def _run_explain(arguments: argparse.Namespace) -> ExitStatus:
    if (arguments.file is None) == (arguments.text is None):
        raise InputError("Give either a FILE or --text. To name a file's text column, use --text-column.")
    return _explain_text(arguments) if arguments.file is None else _explain_file(arguments)


def _explain_text(arguments: argparse.Namespace) -> ExitStatus:
    from hexp.views.terminal import format_for_terminal

    if flags := [f"--{name.replace('_', '-')}" for name in _get_given_options(arguments, _FILE_OPTIONS)]:
        raise InputError(f"{', '.join(flags)} can be used only with a FILE, not with --text.")
    if len(arguments.text) > 2:
        raise InputError("--text takes one text, or two for a pair. Put each in quotation marks.")
    model = _load_model(arguments)
    options = _get_explain_options(arguments, model)
    if arguments.gold:
        labels = [_parse_class(value, model) for value in arguments.gold]
        options["gold"] = labels[0] if len(labels) == 1 else labels
    text = arguments.text[0] if len(arguments.text) == 1 else tuple(arguments.text)
    try:
        explanation = hexp.explain(model, text, arguments.method, **options)
    except InputError:
        raise
    except Exception as error:  # As for a row of a FILE, an unexpected exception counts as the model's.
        logging.getLogger(__name__).debug("The traceback:", exc_info=True)
        raise InputError(f"{model.name} failed: {type(error).__name__}: {error}") from error
    print(format_for_terminal(explanation))
    return ExitStatus.SUCCESS


def _explain_file(arguments: argparse.Namespace) -> ExitStatus:
    from hexp.runs import FailedRows

    if arguments.gold:
        raise InputError("--gold can be used only with --text. Name a FILE's gold labels with --label-column.")
    if arguments.label_column is None and arguments.only:
        raise InputError("--only errors requires gold labels. Name their column with --label-column.")
    output_directory = _check_output_directory(arguments.out)
    table = hexp.read_texts(
        arguments.file,
        arguments.text_column,
        label=arguments.label_column,
        id=arguments.id_column,
        **_get_given_options(arguments, ("sheet", "encoding", "delimiter", "header")),
    )
    model = _load_model(arguments)
    options = _get_explain_options(arguments, model)
    options |= _get_given_options(arguments, ("only", "total_calls", "worker_device"))
    print(escape_control_characters(f"Read {table}"), flush=True)
    warnings.simplefilter("ignore", FailedRows)  # They are printed below, with the file's own row numbers.
    with _connect_to_scheduler(arguments.scheduler) as client:
        run = hexp.explain_many(
            model,
            table.texts,
            arguments.method,
            labels=table.labels,
            ids=table.ids,
            out=output_directory,
            client=client,
            **options,
        )

    failures = [f"Row {table.rows[row]}: {table.problems.get(row, error)}" for row, _, error in run.failures]
    for failure in failures[:_MAX_PRINTED_FAILURES]:
        _print_error(escape_control_characters(failure))
    if len(failures) > _MAX_PRINTED_FAILURES:
        _print_error(f"{len(failures) - _MAX_PRINTED_FAILURES:,} more rows failed.")
    skipped_count = sum(not record.is_error for record in run.unexplained)
    summary = f"Explained {len(run):,}, failed {len(failures):,}."
    if arguments.only:
        summary += f" The other {skipped_count:,} predictions are correct or have no gold label."
    write_csv(output_directory / GROUPS_FILENAME, _iter_group_rows(run))
    report_path = output_directory / REPORT_FILENAME
    if len(run) or run.unexplained:
        hexp.report(run, report_path, title=arguments.file.name, failures=failures)
        summary += f" Open {report_path}"
    else:
        report_path.unlink(missing_ok=True)  # An earlier command's report no longer describes this run.
    print(summary)
    finished_count = len(run) + skipped_count
    if not finished_count:
        return ExitStatus.FAILURE
    return ExitStatus.SUCCESS if finished_count == len(table.texts) else ExitStatus.INCOMPLETE


def _check_output_directory(directory: Path | None) -> Path:
    """Return the expanded directory, unless writing there would overwrite files that no run produced."""
    from hexp.runs.run_directory import HEADER_FILENAME

    if directory is None:
        raise InputError("A FILE requires --out DIRECTORY.")
    directory = directory.expanduser()
    if not (directory / HEADER_FILENAME).exists():
        for path in (directory / GROUPS_FILENAME, directory / REPORT_FILENAME):
            if path.exists():
                raise InputError(f"{path} exists and would be overwritten. Pass a different --out.")
    return directory


def _iter_group_rows(run: Run) -> Iterator[Sequence[object]]:
    """Yield the header of ``groups.csv``, and a row for each of a text's first reasons."""
    yield _GROUP_COLUMNS
    if len(run):
        table = hexp.table(run).rename(columns={"reason": "group"}).round(_GROUP_DECIMALS)
        table = table.loc[table["rank"].fillna(0) <= _GROUPS_PER_TEXT, _GROUP_COLUMNS].astype(object)
        table["positions"] = [" ".join(map(str, positions or ())) for positions in table["positions"]]
        yield from table.where(table.notna(), None).itertuples(index=False)


def _load_model(arguments: argparse.Namespace) -> Classifier:
    source = arguments.model
    if _OBJECT_REFERENCE.fullmatch(source) and not Path(source).exists():
        source = _import_object(source)
    return hexp.load(source, **_get_given_options(arguments, _LOAD_OPTIONS))


def _import_object(reference: str) -> object:
    """Resolve ``module:object``. The working directory is searched first, as ``python -m`` does."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        return pkgutil.resolve_name(reference)
    except Exception as error:
        raise InputError(f"Cannot import {reference}: {type(error).__name__}: {error}") from error


def _get_explain_options(arguments: argparse.Namespace, model: Classifier) -> dict[str, Any]:
    options = _get_given_options(arguments, _EXPLAIN_OPTIONS)
    for name in options.keys() & {"target", "versus"}:
        options[name] = _parse_class(options[name], model)
    return options


def _parse_class(value: str, model: Classifier) -> str | int:
    """Return an integer as a class index, unless a class has that name."""
    return int(value) if value.isdecimal() and value not in model.labels else value


def _get_given_options(arguments: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def _connect_to_scheduler(address: str | None) -> AbstractContextManager[Client | None]:
    if address is None:
        return nullcontext()
    return import_optional_dependency("distributed", "dask").Client(address)


def _print_error(message: str) -> None:
    print("\n".join(map(escape_control_characters, message.split("\n"))), file=sys.stderr)


def _run_reproduce(arguments: argparse.Namespace) -> ExitStatus:
    from hexp.experiments import reproduce

    options = _get_given_options(arguments, ("out", "methods", "texts", "dry_run", "worker_device"))
    with _connect_to_scheduler(arguments.scheduler) as client:
        reproduce(arguments.names, arguments.preset, client=client, **options)
    return ExitStatus.SUCCESS


def _run_verify(arguments: argparse.Namespace) -> ExitStatus:
    from hexp.experiments import verify_results

    table = verify_results(**_get_given_options(arguments, ("texts", "methods", "seed", "directory")))
    print(table.to_string(index=False))
    return ExitStatus.SUCCESS if table["agrees"].all() else ExitStatus.FAILURE


def _run_figures(arguments: argparse.Namespace) -> ExitStatus:
    from hexp.experiments import Results, committed_folder, write_all

    default_directory = arguments.data / "figures" if arguments.data else committed_folder().parent
    output_directory = arguments.out or default_directory
    claims_path, *figure_paths = write_all(Results.read(arguments.data or committed_folder()), output_directory)
    print(f"Wrote {len(figure_paths)} files to {output_directory}, and the claims to {claims_path}")
    return ExitStatus.SUCCESS
