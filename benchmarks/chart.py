"""The main table as bars, one panel for each row, since their scales differ tenfold."""

from operator import attrgetter
from xml.sax.saxutils import escape

from benchmarks.figures import OURS

PANEL, NAMES, LONGEST_BAR, LINE, MARGIN, HEAD = 440, 190, 220, 22, 20, 44

# It brings its own background, so it stays legible when a page's theme is not the system's.
STYLE = """
svg { --paper: #ffffff; --ink: #1f2328; --faint: #59636e; --ours: #0969da; --peer: #a5aeb8; }
@media (prefers-color-scheme: dark) {
  svg { --paper: #0d1117; --ink: #f0f6fc; --faint: #a0a8b2; --ours: #4493f8; --peer: #59636e; }
}
text { font: 13px system-ui, sans-serif; fill: var(--ink); }
.paper { fill: var(--paper); }
.title { font-size: 14px; font-weight: 600; }
.note { font-size: 12px; fill: var(--faint); }
.value { text-anchor: end; }
text.ours { font-weight: 600; }
rect.ours { fill: var(--ours); }
rect.peer { fill: var(--peer); }
"""
TITLE = "django-actors and its peers, in the worse of two runs"
NOTES = {
    "H": "H is the hand-written update; longer is faster",
    "C": "C is objects.create; longer is faster",
    "ms": "median wait; shorter is faster",
}


def draw(contests):
    """Each contest is a panel, and has each library's figure in each run."""
    rows = [
        {name: min(runs, key=attrgetter("merit")) for name, runs in contest.items()}
        for contest in contests
        if len(contest) > 1
    ]
    shapes, top = [_text(MARGIN, 30, TITLE, "title")], 48
    for first in range(0, len(rows), 2):
        pair = rows[first : first + 2]
        for column, figures in enumerate(pair):
            shapes += _panel(figures, MARGIN + column * PANEL, top)
        top += HEAD + LINE * max(map(len, pair)) + 16
    width, height = 2 * PANEL + MARGIN, top
    size = f'viewBox="0 0 {width} {height}" width="{width}" height="{height}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img">',
            f"<title>{TITLE}</title><style>{STYLE}</style>",
            f'<rect class="paper" width="{width}" height="{height}" rx="8"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _panel(figures, left, top):
    work, unit = figures[OURS].work, figures[OURS].unit
    yield _text(left, top + 16, work[0].upper() + work[1:], "title")
    yield _text(left, top + 33, NOTES[unit], "note")
    pixels = LONGEST_BAR / max(figure.value for figure in figures.values())
    start = left + NAMES
    for line, name in enumerate(sorted(figures, key=lambda name: -figures[name].merit)):
        y, kind = top + HEAD + line * LINE, "ours" if name == OURS else "peer"
        length = max(1, figures[name].value * pixels)
        yield _text(left, y + 13, name, kind)
        yield _text(start - 8, y + 13, figures[name].shown, f"{kind} value")
        yield f'<rect class="{kind}" x="{start}" y="{y + 2}" width="{length:.1f}" height="14"/>'


def _text(x, y, content, kind):
    return f'<text class="{kind}" x="{x:.1f}" y="{y}">{escape(content)}</text>'
