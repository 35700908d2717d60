"""Rewrite the tables and the chart of docs/performance.md from the saved results."""

import argparse
import re
import sys
from pathlib import Path

from benchmarks import chart, figures
from benchmarks.catalogue import BACKGROUND, DATABASES, PARTS, ROWS, STRESS

PAGE = Path(__file__).resolve().parents[1] / "docs" / "performance.md"
LEAST_REPEATS = 3
#: marker: the parts whose figures go there, from every database that has them.
SECTIONS = {
    "growth": ["growth"],
    "live": ["live"],
    "fairness": ["flood", "behind", "bothered"],
    "workers": ["workers", "memory", "idle"],
    "carrying": ["carrying"],
    "stress": list(STRESS),
    "background": list(BACKGROUND),
}
NOTHING = "Not measured yet."


def _table(results, database, parts):
    found = [f for part in parts for f in results.get((database, part), {}).get("figures", [])]
    return figures.table(found, targets=False) if found else None


def _machine(results):
    hardware = dict.fromkeys(result["hardware"] for result in results.values())
    versions = dict.fromkeys(v for result in results.values() for v in result["versions"])
    repeats = min(result["repeats"] for result in results.values())
    return (
        f"- Hardware: {'; '.join(hardware)}.\n- Versions: {', '.join(versions)}.\n"
        f"- Repeats behind each median: at least {repeats}."
    )


def _blocks(results):
    blocks = {database: _table(results, database, ROWS) for database in DATABASES}
    for marker, parts in SECTIONS.items():
        blocks[marker] = "\n\n".join(
            f"On {label}:\n\n{table}"
            for database, label in DATABASES.items()
            if (table := _table(results, database, parts))
        )
    return blocks | {"machine": _machine(results)}


def _replace(page, marker, content):
    begin, end = f"<!-- begin {marker} -->", f"<!-- end {marker} -->"
    block = f"{begin}\n\n{content or NOTHING}\n\n{end}"
    page, found = re.subn(f"{begin}.*?{end}", lambda _: block, page, flags=re.DOTALL)
    if found != 1:
        sys.exit(f"The page needs exactly one {begin}, followed by {end}.")
    return page


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("--results", type=Path, default=figures.RESULTS, metavar="FOLDER")
    parser.add_argument(
        "--draft", type=Path, metavar="FOLDER", help="write there instead, and accept small runs"
    )
    parser.add_argument("--section", choices=SECTIONS, help="leave the rest of the page as it is")
    options = parser.parse_args()
    results = {
        (database, part): result
        for database in DATABASES
        for part in SECTIONS.get(options.section, [*ROWS, *PARTS])
        if (result := figures.load(options.results, database, part))
    }
    if not results:
        sys.exit(f"There are no results in {options.results}. Run `make bench` first.")
    small = [
        f"{database}-{part}"
        for (database, part), result in results.items()
        if result["scale"] != 1 or result["repeats"] < LEAST_REPEATS
    ]
    if small and not options.draft:
        sys.exit(
            f"Scaled down, or repeated fewer than {LEAST_REPEATS} times: {', '.join(small)}. "
            "Run these again in full, or pass --draft FOLDER."
        )
    path = (options.draft or PAGE.parent) / PAGE.name
    path.parent.mkdir(parents=True, exist_ok=True)
    blocks = _blocks(results) | {"chart": None}
    if section := options.section:
        # The rest of the page may come from another machine, or other versions.
        blocks = {section: f"{blocks[section]}\n\n{blocks['machine']}"}
    elif rows := [
        results["postgres", row]["figures"] for row in ROWS if ("postgres", row) in results
    ]:
        svg = path.with_suffix(".svg")
        svg.write_text(chart.draw("django-actors and its peers on one PostgreSQL server", rows))
        blocks["chart"] = f"![The PostgreSQL table below, as bars]({svg.name})"
    page = PAGE.read_text()
    for marker, content in blocks.items():
        page = _replace(page, marker, content)
    path.write_text(page)
    print(f"Wrote {path}.")


if __name__ == "__main__":
    main()
