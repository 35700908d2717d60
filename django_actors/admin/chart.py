"""Throughput as bars, for a template to draw in SVG."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from django_actors.admin import display
from django_actors.admin.figures import ListUrl, figure
from django_actors.operating.criteria import Period
from django_actors.operating.status import Bucket, Count

_STEP = 10
_HEIGHT = 40


def chart(
    title: object,
    buckets: Sequence[Bucket],
    count: Callable[[Bucket], Count],
    url: ListUrl,
    status: str,
) -> dict[str, Any]:
    counts = [count(bucket) for bucket in buckets]
    tallest = max(1, *(each.value + each.beyond for each in counts))
    bars = []
    for number, (bucket, each) in enumerate(zip(buckets, counts, strict=True)):
        # Rounded up, so that one beside thousands still shows.
        height = math.ceil(_HEIGHT * (each.value + each.beyond) / tallest)
        start = f"{display.local(bucket.start):%H:%M}"
        bars.append(
            {
                "x": number * _STEP,
                "y": _HEIGHT - height,
                "height": height,
                "at": start,
                "count": each,
                "url": url(status=status, finished=str(Period(bucket.start, bucket.end))),
            }
        )
    whole = url(status=status, finished=str(Period(buckets[0].start, buckets[-1].end)))
    return {
        "title": title,
        "tone": status,
        "bars": bars,
        "total": figure(sum(counts, Count()), whole),
        "view_box": f"0 0 {len(bars) * _STEP - 1} {_HEIGHT}",
    }
