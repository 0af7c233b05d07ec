"""Update the generated tables in README.md and docs/ from the committed results.

A page requests one with ``<!-- make figures: table NAME -->`` or ``<!-- make figures: claims NAME -->``, and the
generated text ends at the next ``<!-- end -->``.
"""

import re
from pathlib import Path

from hexp.experiments import Results, claims, committed_results
from hexp.experiments.reporting.export import build_grids, get_report

ROOT = Path(__file__).resolve().parent.parent
GENERATED_SECTION = re.compile(
    r"(?P<start><!-- make figures: (?P<kind>table|claims) (?P<name>[\w-]+) -->\n).*?(?P<end><!-- end -->)", re.DOTALL
)


def list_pages() -> list[Path]:
    return [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def update_page(page: str, results: Results) -> str:
    """Return the Markdown `page` with each generated section recomputed from `results`."""

    def render_section(section: re.Match[str]) -> str:
        if section["kind"] == "claims":
            body = str(claims(results, section["name"]))
        else:
            body = "\n\n".join(grid.to_markdown() for grid in build_grids(get_report(results, section["name"])))
        return f"{section['start']}\n{body or 'Not run.'}\n\n{section['end']}"

    return GENERATED_SECTION.sub(render_section, page)


def main() -> None:
    results = committed_results()
    for path in list_pages():
        page = path.read_text(encoding="utf-8")
        if (updated_page := update_page(page, results)) != page:
            path.write_text(updated_page, encoding="utf-8")
            print(f"Updated {path.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
