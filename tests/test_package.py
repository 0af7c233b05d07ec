"""The package as a whole: its imports, its dependencies, and what may be committed."""

import ast
import json
import os
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from itertools import chain
from pathlib import Path

import pandas as pd
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import hexp

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
LAYERS = """errors progress storage migrations garbage_collection text reasons summary explanation models scoring
batching training methods metrics runs tabular sheets analysis views experiments cli __main__"""
SENTENCE_PRINTED_BY_JU_ET_AL = "A beguiling splash of pastel colors and prankish comedy from Disney."


def find_imports(node):
    """Yield the dotted name of everything that is imported at run time."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Import):
            yield from (alias.name for alias in child.names)
        elif isinstance(child, ast.ImportFrom):
            yield from (f"{child.module}.{alias.name}" for alias in child.names)
        elif isinstance(child, ast.Call) and ast.unparse(child.func) == "import_optional_dependency":
            yield ast.literal_eval(child.args[0])
        elif not (isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING"):
            yield from find_imports(child)


def list_package_imports():
    """Return a (layer, imported name) pair for each import in the package."""
    return [
        (path.relative_to(ROOT).parts[1].removesuffix(".py"), name)
        for path in (ROOT / "hexp").rglob("*.py")
        for name in find_imports(ast.parse(path.read_text(encoding="utf-8")))
    ]


def parse_distribution_names(requirements):
    return {canonicalize_name(Requirement(requirement).name) for requirement in requirements}


def test_heavy_libraries_are_imported_lazily():
    script = """
import sys, hexp
assert not {"torch", "pandas", "matplotlib", "scipy"} & set(sys.modules)
model = hexp.load(lambda texts: [[0.4, 0.6]] * len(texts), labels=["a", "b"])
explanation = hexp.explain(model, "x y")
hexp.plot(explanation)
hexp.evaluate(model, explanation)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("name", hexp.__all__)
def test_public_name_is_documented(name):
    assert getattr(hexp, name).__doc__
    assert f"hexp.{name}" in (ROOT / "docs" / "interface.md").read_text(encoding="utf-8")


def test_imports_point_to_lower_layers():
    order = LAYERS.split()
    edges = {(layer, name.split(".")[1]) for layer, name in list_package_imports() if name.startswith("hexp.")}
    upward = {(layer, target) for layer, target in edges if order.index(target) > order.index(layer)}
    assert upward == {("explanation", "views")}  # Jupyter's display hook.


def test_declared_dependencies_match_the_imports():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    required = parse_distribution_names(project["dependencies"])
    optional = parse_distribution_names(chain.from_iterable(project["optional-dependencies"].values()))
    modules = {name.split(".")[0] for _, name in list_package_imports()} - sys.stdlib_module_names - {"hexp"}
    distributions = packages_distributions()
    imported = {canonicalize_name(name) for module in modules for name in distributions[module]}
    assert required <= imported
    assert imported <= required | optional


def test_init_files_only_export_names():
    for path in (ROOT / "hexp").rglob("__init__.py"):
        node_types = {type(node) for node in ast.parse(path.read_text(encoding="utf-8")).body}
        assert node_types <= {ast.Expr, ast.Import, ast.ImportFrom, ast.Assign}, path


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_is_stored_with_portable_outputs(path):
    text = path.read_text(encoding="utf-8")
    notebook = json.loads(text)
    assert all(cell["execution_count"] for cell in notebook["cells"] if cell["cell_type"] == "code")
    assert "widgets" not in notebook["metadata"] and "vnd.jupyter.widget" not in text
    assert not re.search(r"[ \"'](/(home|Users|tmp|work|root)/|[A-Z]:\\\\)", text)
    assert len(text) < 1_400_000


@pytest.mark.skipif(not os.environ.get("HEXP_DATA"), reason="HEXP_DATA is not set")
def test_no_tracked_file_quotes_a_data_set():
    def find_word_ngrams(text, length=8):
        words = re.findall(r"[a-z']+", text.lower())
        return zip(*(words[i:] for i in range(length)))

    tracked = subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines()
    tracked_ngrams = {
        ngram for name in tracked for ngram in find_word_ngrams((ROOT / name).read_text("utf-8", errors="ignore"))
    }
    tracked_ngrams = {ngram for ngram in tracked_ngrams if len(set(ngram)) > 4}
    tracked_ngrams -= set(find_word_ngrams(SENTENCE_PRINTED_BY_JU_ET_AL))
    paths = list(Path(os.environ["HEXP_DATA"]).glob("*/*.parquet"))
    assert paths
    for path in paths:
        table = pd.read_parquet(path)
        for column in {"text", "sentence", "premise", "hypothesis"} & set(table):
            assert not [
                shared for text in table[column] if (shared := tracked_ngrams.intersection(find_word_ngrams(text)))
            ], path
