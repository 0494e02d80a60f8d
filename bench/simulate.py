"""The real decision functions, driving a job on a simulated server of any size.

Live requests arrive at random, share the cores equally with each other and with the job, and
then wait for the disk. The functions are called in Postgres; nothing here decides pacing.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np

from bench.lab import Connection, Lab
from bench.model import Figures, Ref, Scene, Target, Trial

TICK_MS = 0.5
REQUEST_MS = 2.0  # of CPU
ROW_MS = 0.01
CHUNK_MS = 2.0  # CPU that a chunk costs whatever its size
SLICE_MS = 20.0
WINDOW_MS = 1000.0
SECONDS = 12
CORES = (2, 8, 32, 128)
DISKS = {"fast disk": 1.0, "slow disk": 20.0}
LOADS = (0, 30, 75, 110)

_AFTER_CHUNK = """
    SELECT m::text, law.new_ema_ms, law.sleep_seconds * 1000
    FROM (SELECT pgthrottle._see_work(%(m)s::pgthrottle._model, %(seen)s, false, %(elapsed)s)
          OFFSET 0) a(seen),
        pgthrottle._goal_ms(seen, NULL) goal,
        LATERAL (SELECT pgthrottle._see_chunk(seen, %(rows)s, %(rows)s, %(ms)s, goal)
                 OFFSET 0) b(m),
        pgthrottle._budget_ms(m, goal) budget,
        pgthrottle.next_chunk_backoff(
            pgthrottle._observation(m, %(ms)s, budget, 0), %(ema)s, budget, 2000, 2) law"""
_AFTER_SLICE = "SELECT pgthrottle._see_rest(%s::pgthrottle._model, %s, %s, %s)::text"


@dataclass
class Machine:
    """A server under live traffic, whose clients have a pool of connections."""

    cores: int
    commit_ms: float
    load: float
    seed: int

    def __post_init__(self) -> None:
        self.random = np.random.default_rng(self.seed)
        self.rate = self.load * self.cores / REQUEST_MS
        self.pool = 8 * self.cores + round(2 * self.rate * self.commit_ms)
        self.queued = self.computing = self.committing = 0
        self.requests: list[int] = []  # in the system, at each tick
        self.working: list[bool] = []
        for _ in range(1000):
            self.tick(job=False)
        self.requests.clear()
        self.working.clear()

    @property
    def now(self) -> float:
        return len(self.requests) * TICK_MS

    @property
    def in_flight(self) -> int:
        return self.computing + self.committing

    def tick(self, *, job: bool, asleep: bool = False) -> float:
        """Let one tick pass, and return the CPU time that each running process got."""
        share = TICK_MS * min(1.0, self.cores / max(1, self.computing + job))
        computed = int(self.random.binomial(self.computing, share / REQUEST_MS))
        committed = int(self.random.binomial(self.committing, TICK_MS / self.commit_ms))
        self.queued += int(self.random.poisson(self.rate * TICK_MS))
        admitted = min(self.queued, self.pool - self.in_flight)
        self.queued -= admitted
        self.computing += admitted - computed
        self.committing += computed - committed
        self.requests.append(self.queued + self.in_flight)
        self.working.append(not asleep)
        return share

    def compute(self, ms: float) -> None:
        while ms > 0:
            ms -= self.tick(job=True)

    def wait(self, ms: float, *, asleep: bool) -> None:
        for _ in range(round(ms / TICK_MS)):
            self.tick(job=False, asleep=asleep)

    def wake_delay(self) -> float:
        """A process that wakes waits when every core is taken."""
        full = self.computing >= self.cores
        return 0.1 + (float(self.random.exponential(1.0)) if full else 0.0)


def _run_job(conn: Connection, machine: Machine, seconds: float) -> list[tuple[float, int]]:
    """When each chunk ended, and its rows."""
    model = conn.execute("SELECT pgthrottle._new_model()::text").fetchall()[0][0]
    ema, sampled = None, 0.0
    chunks: list[tuple[float, int]] = []
    while machine.now < seconds * 1000:
        wanted = "SELECT pgthrottle._learnt_size(%s::pgthrottle._model, %s::bigint)"
        rows = round(conn.execute(wanted, [model, len(chunks)]).fetchall()[0][0])
        began = machine.now
        machine.compute(CHUNK_MS + rows * ROW_MS)
        seen = {"seen": machine.in_flight, "elapsed": machine.now - sampled}
        sampled = machine.now
        machine.wait(machine.commit_ms, asleep=False)
        chunks.append((machine.now, rows))
        measured = {"m": model, "rows": rows, "ms": machine.now - began, "ema": ema, **seen}
        model, ema, sleep = conn.execute(_AFTER_CHUNK, measured).fetchall()[0]
        while sleep >= TICK_MS:
            piece = min(sleep, SLICE_MS)
            machine.wait(piece, asleep=True)
            sleep -= piece
            if piece >= 4:
                sample = [model, machine.in_flight, machine.wake_delay(), piece]
                model = conn.execute(_AFTER_SLICE, sample).fetchall()[0][0]
    return chunks


def simulate(
    conn: Connection, cores: int, commit_ms: float, percent: int, seconds: int = SECONDS
) -> Figures:
    """Figures for the last two thirds of a run that starts under load."""
    machine = Machine(cores, commit_ms, percent / 100, seed=cores)
    chunks = _run_job(conn, machine, seconds)
    alone = Machine(cores, commit_ms, percent / 100, seed=cores)
    alone.wait(machine.now, asleep=True)
    step = round(WINDOW_MS / TICK_MS)
    duties = [statistics.fmean(machine.working[i * step :][:step]) for i in range(seconds)]
    first = seconds // 3
    duty = statistics.fmean(duties[first:])
    # By Little's law, latency is in proportion to the requests in the system.
    with_job, without = (statistics.fmean(m.requests[first * step :]) for m in (machine, alone))
    rows = sum(rows for at, rows in chunks if at >= first * WINDOW_MS)
    return {
        "duty": duty,
        "speed": rows * ROW_MS / (machine.now - first * WINDOW_MS),
        "swing": statistics.pstdev(duties[first:]),
        "settles": next(i for i, d in enumerate([*duties, duty]) if abs(d - duty) <= 0.15),
        # An overloaded server's backlog grows without end, with or without the job.
        "slowdown": with_job / without if 0 < percent < 100 else None,
    }


def _label(cores: int, disk: str) -> str:
    return f"{cores} cores, {disk}"


def _trials(lab: Lab) -> Iterator[Trial]:
    seconds = max(3, round(SECONDS * min(1, lab.scale)))
    for percent, (disk, commit_ms), cores in product(LOADS, DISKS.items(), CORES):
        measure = partial(simulate, lab.conn, cores, commit_ms, percent, seconds)
        yield Trial(f"{percent}% load", _label(cores, disk), measure, baseline=True)


SCENE = Scene(
    "simulation",
    "Simulated: the decision functions on other machines",
    _trials,
    {
        "duty": "share awake",
        "speed": "speed / one core flat out",
        "slowdown": "mean live latency / no job",
        "settles": "settles, s",
        "swing": "swing",
    },
    [
        Target(
            f"simulated: swing at 75% load ({_label(cores, disk)})",
            Ref("75% load", _label(cores, disk), "swing"),
            "<=",
            0.2,
        )
        for cores, disk in product((CORES[0], CORES[-1]), DISKS)
    ],
    rounds=1,
)
