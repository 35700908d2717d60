"""A measured figure and its target, as printed and as saved."""

import json
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median

RESULTS = Path(__file__).parent / "results"
OURS = "django-actors"


@dataclass
class Figure:
    work: str
    unit: str
    contender: str = OURS
    items: int | None = None
    at_least: float | None = None
    at_most: float | None = None
    #: One for each repeat.
    values: list[float] = field(default_factory=list)
    #: For a ratio: each repeat's own rate, and its yardstick's, in operations a second.
    rates: list[float] = field(default_factory=list)
    yardsticks: list[float] = field(default_factory=list)

    def add_ratio(self, rate, yardstick):
        self.values.append(rate / yardstick)
        self.rates.append(rate)
        self.yardsticks.append(yardstick)

    def aim_at(self, target):
        """Set the target, which is the most for a wait and the least for a rate."""
        if self.unit == "ms":
            self.at_most = target
        else:
            self.at_least = target

    @property
    def value(self):
        return median(self.values)

    @property
    def yardstick(self):
        return median(self.yardsticks)

    @property
    def merit(self):
        """Higher is better, for a rate and for a wait."""
        return -self.value if self.unit == "ms" else self.value

    @property
    def shown(self):
        return f"{number(self.value)} {self.unit}".strip()

    @property
    def target(self):
        if self.at_least is not None:
            return f"at least {number(self.at_least)} {self.unit}"
        return "" if self.at_most is None else f"at most {number(self.at_most)} {self.unit}"

    @property
    def verdict(self):
        if self.at_least is not None:
            return "met" if self.value >= self.at_least else "missed"
        if self.at_most is not None:
            return "met" if self.value <= self.at_most else "missed"
        return ""


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def markdown(rows):
    """A table whose first row is its head. Columns with nothing in them are left out."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    head, *body = zip(*columns, strict=True)
    return "\n".join(
        f"| {' | '.join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))} |"
        for row in [head, ["-" * width for width in widths], *body]
    )


def table(figures):
    rows = [
        ["work", "contender", "items", "median", "range", "a second", "yardstick", "target", ""]
    ]
    several = any(figure.contender != OURS for figure in figures)
    previous = None
    for figure in figures:
        rows.append(
            [
                "" if figure.work == previous else figure.work,
                figure.contender if several else "",
                f"{figure.items:,}" if figure.items else "",
                figure.shown,
                f"{number(min(figure.values))} to {number(max(figure.values))}",
                number(median(figure.rates)) if figure.rates else "",
                number(figure.yardstick) if figure.yardsticks else "",
                figure.target,
                figure.verdict,
            ]
        )
        previous = figure.work
    return markdown(rows)


def save(folder, database, part, figures, **circumstances):
    folder.mkdir(parents=True, exist_ok=True)
    content = {**circumstances, "figures": [asdict(figure) for figure in figures]}
    (folder / f"{database}-{part}.{time.time_ns()}.json").write_text(json.dumps(content, indent=1))


def load(folder, database, part):
    """Its runs, oldest first."""
    paths = sorted(folder.glob(f"{database}-{part}.*.json"))
    runs = (json.loads(path.read_text()) for path in paths)
    return [run | {"figures": [Figure(**figure) for figure in run["figures"]]} for run in runs]
