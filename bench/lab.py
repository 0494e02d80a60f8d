"""The throw-away server, and running jobs on it against the clock."""

from __future__ import annotations

import csv
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import psycopg
from psycopg.rows import dict_row

import pgthrottle
from bench.model import Figures
from pgthrottle import traffic
from pgthrottle.sandbox import Server

DATABASE = "bench"
ROLE = "job"
# Durability is left at its defaults. Checkpoints are taken between rounds, so that none falls on
# one contender and spares the next.
SETTINGS = {
    "shared_buffers": "1GB",
    "max_wal_size": "16GB",
    "min_wal_size": "2GB",
    "checkpoint_timeout": "30min",
}
WARM_UP = 0.2

Connection = psycopg.Connection[Any]
Job = Callable[[Connection, threading.Event], Figures | None]
"""Works on its own connection until done, cancelled or told to stop. May add figures."""


@dataclass
class Run:
    """Jobs in progress. `ended` and `figures` are set once they have stopped."""

    started: float
    futures: list[Future[Figures]]
    ended: float = 0.0
    figures: Figures = field(default_factory=dict)

    def wait(self, seconds: float | None) -> bool:
        """Whether the jobs all end within this time."""
        return not wait(self.futures, seconds).not_done


@dataclass
class Lab:
    """What scenes work with. `conn` is the jobs' role, which has no monitoring grant."""

    server: Server
    admin: Connection
    conn: Connection
    scale: float
    window: float
    chunks_folder: Path | None
    built: set[str] = field(default_factory=set)

    def rows(self, full_size: int) -> int:
        return max(100, round(full_size * self.scale))

    def value(self, query: str, *params: object) -> Any:
        """The first column of a query's first row, as the superuser sees it."""
        return self.admin.execute(query, params or None).fetchall()[0][0]

    def capacity(self) -> float:
        return traffic.capacity(self.server, DATABASE, self.window)

    def traffic(self, rate: float, script: str = traffic.READ_AND_UPDATE) -> traffic.Traffic:
        return traffic.Traffic(self.server, DATABASE, rate, script=script, limit=60 + self.window)

    @contextmanager
    def running(self, *jobs: Job) -> Iterator[Run]:
        """Start the jobs together; stop those that are still at work when the block ends."""
        stop = threading.Event()
        ends: list[float] = []

        def work(job: Job, conn: Connection) -> Figures:
            try:
                return job(conn, stop) or {}
            except psycopg.errors.QueryCanceled:
                if not stop.is_set():
                    raise
                return {}
            finally:
                ends.append(time.time())

        with ExitStack() as stack:
            conns = [
                stack.enter_context(self.server.connect(dbname=DATABASE, user=ROLE)) for _ in jobs
            ]
            pool = stack.enter_context(ThreadPoolExecutor())
            position = self.value("SELECT pg_current_wal_insert_lsn()::text")
            run = Run(time.time(), [pool.submit(work, *p) for p in zip(jobs, conns, strict=True)])
            try:
                yield run
            finally:
                stop.set()
                while not run.wait(0):
                    self.admin.execute(
                        "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE usename = %s",
                        [ROLE],
                    )
                    run.wait(0.25)
        run.ended = max(ends)
        wal = self.value("SELECT pg_current_wal_insert_lsn() - %s::pg_lsn", position)
        run.figures = {"seconds": run.ended - run.started, "wal_mb": float(wal) / 2**20}
        for future in run.futures:
            run.figures |= future.result()

    def measure(
        self,
        *jobs: Job,
        count: Callable[[], int],
        window: float | None = None,
        rate: float | None = None,
    ) -> Figures:
        """Time jobs to their end, or for `window` seconds, under `rate` live transactions a second.

        `count` says afterwards how many rows they did, unless a job gave the figure `rows`.
        Capacity drifts, so a full window is preceded by a stretch of the same traffic alone.
        """
        lead = min(window / 2, self.window) if window and window >= self.window else 0
        with ExitStack() as stack:
            if rate:
                live = stack.enter_context(self.traffic(rate))
                time.sleep(WARM_UP + lead)
            with self.running(*jobs) as run:
                run.wait(window)
        figures = {"rows": count(), **run.figures}
        figures["rows_per_second"] = figures["rows"] / figures["seconds"]
        slept = self.value("SELECT avg(slept_ms) FROM pgthrottle.status")
        if slept is not None:
            figures["asleep"] = float(slept) / 1000 / figures["seconds"]
        if rate:
            figures |= asdict(traffic.latency(live.requests, run.started, run.ended))
            figures["live_tps"] = rate
            if lead:
                before = traffic.latency(live.requests, run.started - lead, run.started)
                figures |= {"p50_before": before.p50, "p90_before": before.p90}
        return figures

    def no_job(self, window: float, rate: float) -> Figures:
        """Live latency with nothing else running."""
        figures = self.measure(_rest, count=int, window=window, rate=rate)
        return {key: value for key, value in figures.items() if key.startswith(("p", "live"))}

    def chunks(self) -> list[dict[str, Any]]:
        """pgthrottle.chunks for the jobs of this trial."""
        with self.conn.cursor(row_factory=dict_row) as cursor:
            return cursor.execute("SELECT * FROM pgthrottle.chunks ORDER BY job, chunk").fetchall()

    def clear(self, label: str) -> None:
        """End a trial: save its chunks if asked to, and leave nothing for the next to pay for."""
        if self.chunks_folder and (chunks := self.chunks()):
            self.chunks_folder.mkdir(parents=True, exist_ok=True)
            with (self.chunks_folder / f"{label}.csv").open("w", newline="") as file:
                writer = csv.DictWriter(file, chunks[0])
                writer.writeheader()
                writer.writerows(chunks)
        # A job that was cut off can show as running for up to a second.
        while self.value("SELECT count(*) FROM pgthrottle.status WHERE state = 'running'"):
            time.sleep(0.05)
        for (job,) in self.conn.execute("SELECT job FROM pgthrottle.status").fetchall():
            self.conn.execute("SELECT pgthrottle.forget(%s)", [job])
        self.conn.execute("DROP SCHEMA IF EXISTS trial CASCADE; CREATE SCHEMA trial")


def _rest(_conn: Connection, stop: threading.Event) -> None:
    stop.wait()


@contextmanager
def open_lab(scale: float, window: float, chunks_folder: Path | None) -> Iterator[Lab]:
    """Start a server with pgthrottle, the live table, and the schemas `staging` and `trial`."""
    with Server(SETTINGS) as server:
        with server.connect() as conn:
            conn.execute(f"CREATE ROLE {ROLE} LOGIN")
            conn.execute(f"CREATE DATABASE {DATABASE} OWNER {ROLE}")
        traffic.prepare(server, DATABASE)
        with (
            server.connect(dbname=DATABASE) as admin,
            server.connect(dbname=DATABASE, user=ROLE) as conn,
        ):
            pgthrottle.install(conn)
            conn.execute("CREATE SCHEMA staging; CREATE SCHEMA trial")
            yield Lab(server, admin, conn, scale, window, chunks_folder)
