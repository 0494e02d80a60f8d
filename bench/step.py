"""The scene in which load arrives in the middle of a job, and leaves again."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial

from bench import contenders, tables, workloads
from bench.lab import Lab
from bench.model import Figures, Ref, Scene, Target, Trial
from pgthrottle import traffic
from pgthrottle.report_series import Span, per_second, read_series
from pgthrottle.status import status

TICK = 0.05
SLICE = 0.25


def delay(start: float, end: float, holds: Callable[[float], bool]) -> float:
    """Seconds from `start` until `holds`; the whole time to `end` if it never does."""
    ticks = (i * TICK for i in range(1, int((end - start) / TICK) + 1))
    return next((seconds for seconds in ticks if holds(start + seconds)), end - start)


def _spans(lab: Lab) -> tuple[list[Span], list[Span]]:
    """The job's rows and its sleeps."""
    series = read_series(lab.conn, status(lab.conn)[0])
    if series is None:
        raise RuntimeError("the job committed no chunk")
    return series.rows, [span for spans in series.sleeps.values() for span in spans]


def _step(lab: Lab, rate: float) -> Figures:
    source = tables.source(lab, tables.Data(lab.rows(2 * workloads.LONG)))
    with lab.running(contenders.UPSERTS["automatic"](source, tables.target(lab))) as run:
        time.sleep(lab.window / 2)
        with lab.traffic(rate) as live:
            time.sleep(lab.window)
        time.sleep(lab.window + 0.3)
    arrived, left = live.requests[0].due, live.requests[-1].due
    rows, sleeps = _spans(lab)
    idle_speed = per_second(rows, (2 * run.started + arrived) / 3, arrived)
    settled = arrived + (left - arrived) / 3
    moments = [run.started + i * SLICE for i in range(int(run.figures["seconds"] / SLICE))]
    return {
        "idle_speed": idle_speed,
        "busy_speed": per_second(rows, settled, left),
        "backs_off": delay(arrived, left, lambda t: per_second(sleeps, t - SLICE, t) >= 0.5),
        "recovers": delay(
            left,
            left + lab.window + 0.3,
            lambda t: per_second(rows, t - 0.5, t) >= 0.8 * idle_speed,
        ),
        **asdict(traffic.latency(live.requests, settled, left)),
        "load_seconds": round(left - arrived, 2),
        "series": [
            [
                round(t + SLICE / 2 - arrived, 2),
                round(per_second(rows, t, t + SLICE)),
                round(per_second(sleeps, t, t + SLICE), 2),
            ]
            for t in moments
        ],
    }


def _trials(lab: Lab) -> Iterator[Trial]:
    yield Trial("75% load", "automatic", partial(_step, lab, 0.75 * lab.capacity()))


_figure = partial(Ref, "75% load", "automatic")

SCENE = Scene(
    "step",
    "Load arrives, then leaves",
    _trials,
    {
        "idle_speed": "rows/s before",
        "busy_speed": "rows/s under load",
        "backs_off": "backs off, s",
        "recovers": "recovers, s",
        **workloads.LATENCY,
    },
    [
        Target("seconds to back off", _figure("backs_off"), "<=", 1),
        Target("seconds back to 80% of idle speed", _figure("recovers"), "<=", 3),
    ],
)
