"""Rewrite the manual's tables and chart from the latest saved runs."""

import argparse
import re
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks import chart, figures
from benchmarks.catalogue import (
    BACKGROUND,
    DATABASES,
    INTERFACES,
    ISOLATION,
    PARTS,
    PRESSURE,
    ROWS,
    STRESS,
)
from benchmarks.figures import OURS, markdown, number

DOCS = Path(__file__).resolve().parents[1] / "docs"
PAGES = "performance.md", "under-load.md"
LEAST_REPEATS = 3
#: The percentage of the processors that may be in use just before a part.
MOST_BUSY = 15
#: marker: the parts whose figures go there, with a column for each database.
SECTIONS = {
    "databases": ROWS,
    "interfaces": list(INTERFACES),
    "growth": ["growth"],
    "hashes": ["hashes"],
    "live": ["live"],
    "fairness": ["flood", "behind", "bothered"],
    "workers": ["workers", "memory", "idle"],
    "carrying": ["carrying"],
    "stress": list(STRESS),
    "background": list(BACKGROUND),
    "isolation": list(ISOLATION),
    "pressure": list(PRESSURE),
}


def _medians(runs):
    """For each work and contender, its figure in each run."""
    found = defaultdict(list)
    for figure in (figure for run in runs for figure in run["figures"]):
        found[figure.work, figure.contender].append(figure)
    return found


def _span(values):
    return " to ".join(dict.fromkeys(number(value) for value in (min(values), max(values))))


def _cell(runs):
    return f"{_span([figure.value for figure in runs])} {runs[0].unit}".strip() if runs else ""


def _by_database(results, parts):
    cells = defaultdict(dict)
    for part in parts:
        for database in DATABASES:
            for (work, who), runs in _medians(results.get((database, part), [])).items():
                if who == OURS or part not in ROWS:
                    cells[work if who == OURS else f"{work}: {who}"][database] = _cell(runs)
    rows = [[work, *(row.get(name, "") for name in DATABASES)] for work, row in cells.items()]
    return markdown([["work", *DATABASES.values()], *rows]) if rows else None


def _contest(runs):
    """Each library's figures in one row. Of its several set-ups, the best stands for it."""
    libraries = defaultdict(list)
    for (_, contender), its in _medians(runs).items():
        libraries[contender.partition(",")[0]].append(its)
    return {
        name: max(set_ups, key=lambda its: min(figure.merit for figure in its))
        for name, set_ups in libraries.items()
    }


def _peers(contests):
    names = list(dict.fromkeys(name for contest in contests for name in contest))
    rows = [["work", *names, "the yardstick, a second"]]
    for contest in contests:
        ours = contest[OURS]
        yardsticks = [figure.yardstick for figure in ours if figure.yardsticks]
        cells = [_cell(contest.get(name)) for name in names]
        rows.append([ours[0].work, *cells, _span(yardsticks) if yardsticks else ""])
    return markdown(rows)


def _machine(results):
    runs = [run for each in results.values() for run in each]
    hardware = dict.fromkeys(run["hardware"] for run in runs)
    versions = dict.fromkeys(version for run in runs for version in run["versions"])
    return f"- Hardware: {'; '.join(hardware)}.\n- Versions: {', '.join(versions)}."


def _runs_of(part):
    """A ratio to a yardstick swings most, and is what gets quoted."""
    return 2 if part in ROWS else 1


def _flaws(part, runs):
    if len(runs) < _runs_of(part):
        yield "run only once"
    if any(run["scale"] != 1 or run["repeats"] < LEAST_REPEATS for run in runs):
        yield f"scaled down, or with fewer than {LEAST_REPEATS} repeats"
    if any(run["busy"] > MOST_BUSY for run in runs):
        yield "begun on a busy machine"


def _replace(page, marker, content):
    begin, end = f"<!-- begin {marker} -->", f"<!-- end {marker} -->"
    block = f"{begin}\n\n{content}\n\n{end}"
    return re.sub(f"{begin}.*?{end}", lambda _: block, page, flags=re.DOTALL)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("--results", type=Path, default=figures.RESULTS, metavar="FOLDER")
    parser.add_argument(
        "--draft", type=Path, metavar="FOLDER", help="write there instead, and accept any run"
    )
    options = parser.parse_args()
    results = {
        (database, part): runs
        for database in DATABASES
        for part in [*ROWS, *PARTS]
        if (runs := figures.load(options.results, database, part)[-_runs_of(part) :])
    }
    if not results:
        sys.exit(f"There are no results in {options.results}. Run `make bench` first.")
    flaws = [
        f"{part} on {database} was {flaw}."
        for (database, part), runs in results.items()
        for flaw in _flaws(part, runs)
    ]
    if flaws and not options.draft:
        sys.exit("\n".join([*flaws, "Run these again, or pass --draft FOLDER."]))
    folder = options.draft or DOCS
    folder.mkdir(parents=True, exist_ok=True)
    blocks = {marker: _by_database(results, parts) for marker, parts in SECTIONS.items()}
    if contests := [_contest(results["postgres", r]) for r in ROWS if ("postgres", r) in results]:
        blocks |= {"peers": _peers(contests), "machine": _machine(results)}
        (folder / "performance.svg").write_text(chart.draw(contests))
    for name in PAGES:
        page = (DOCS / name).read_text()
        for marker, content in blocks.items():
            page = _replace(page, marker, content) if content else page
        (folder / name).write_text(page)
        print(f"Wrote {folder / name}.")


if __name__ == "__main__":
    main()
