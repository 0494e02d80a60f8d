"""The ways of doing a job that the benchmark compares."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import psutil
import psycopg
from psycopg import sql

from bench.lab import DATABASE, ROLE, Connection, Job, Lab
from bench.model import Figures
from bench.tables import COLUMNS


def upsert_sql(source: str, target: str, condition: str = "true") -> str:
    assignments = ", ".join(f"{column} = excluded.{column}" for column in COLUMNS)
    return f"""INSERT INTO {target} SELECT * FROM {source} WHERE {condition}
               ON CONFLICT (id) DO UPDATE SET {assignments}"""


def statement(text: str, target: str) -> Job:
    """One statement. If it is cut off, it is credited with the rows that it had written."""

    def job(conn: Connection, _stop: threading.Event) -> Figures:
        with conn.transaction():
            try:
                with conn.transaction():
                    return {"rows": conn.execute(text).rowcount}
            except psycopg.errors.QueryCanceled:
                written = conn.execute(
                    """SELECT n_tup_ins + n_tup_upd + n_tup_del FROM pg_stat_xact_user_tables
                       WHERE relid = %s::regclass""",
                    [target],
                )
                return {"rows": written.fetchall()[0][0]}

    return job


def call(procedure: str, *arguments: str, **options: object) -> Job:
    """A CALL of one of pgthrottle's procedures."""
    parts: list[sql.Composable] = [sql.Literal(argument) for argument in arguments]
    parts += [sql.SQL("{} => {}").format(sql.Identifier(k), v) for k, v in options.items()]
    query = sql.SQL("CALL {}({})").format(
        sql.Identifier("pgthrottle", procedure), sql.SQL(", ").join(parts)
    )

    def job(conn: Connection, _stop: threading.Event) -> None:
        conn.execute(query)

    return job


def _chunked(size: int, pacer: Callable[[], Callable[[float], float]]) -> Callable[[str, str], Job]:
    """A client's loop over ranges of ids. A pacer turns a chunk's ms into seconds of sleep."""

    def job(source: str, target: str, conn: Connection, stop: threading.Event) -> None:
        query = upsert_sql(source, target, "id > %s AND id <= %s")
        sleep_after = pacer()
        done = 0
        while not stop.is_set():
            started = time.monotonic()
            if conn.execute(query, [done, done + size]).rowcount < size:
                return
            done += size
            stop.wait(sleep_after((time.monotonic() - started) * 1000))

    return lambda source, target: partial(job, source, target)


def _article_pacer() -> Callable[[float], float]:
    """The article's law in the client, with the constants of classic pacing."""
    ema: float | None = None

    def sleep_after(ms: float) -> float:
        nonlocal ema
        ema = ms if ema is None else 0.5 * ms + 0.5 * ema
        return min(2000, 2 * max(0, ema - 200)) / 1000

    return sleep_after


UPSERTS: dict[str, Callable[[str, str], Job]] = {
    "statement": lambda source, target: statement(upsert_sql(source, target), target),
    "unpaced": _chunked(5000, lambda: lambda _ms: 0.0),
    "fixed-sleep": _chunked(5000, lambda: lambda _ms: 0.5),
    "article": _chunked(1000, _article_pacer),
    "classic": partial(call, "throttled_upsert", pacing="classic"),
    "automatic": partial(call, "throttled_upsert"),
}


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    with (
        open(os.devnull, "w") as nowhere,
        contextlib.redirect_stdout(nowhere),
        contextlib.redirect_stderr(nowhere),
    ):
        yield


def pg_upsert(lab: Lab, source: str, target: str) -> Job:
    """pg-upsert's whole run, checks included. It needs the source under the target's name."""
    from pg_upsert import PgUpsert

    schema, table = target.split(".")
    lab.conn.execute(f"""
        DROP SCHEMA IF EXISTS incoming CASCADE; CREATE SCHEMA incoming;
        CREATE TABLE incoming.{table} AS TABLE {source};
        ALTER TABLE incoming.{table} ADD PRIMARY KEY (id)""")
    lab.conn.execute(f"VACUUM (FREEZE, ANALYZE) incoming.{table}")

    def job(conn: Connection, _stop: threading.Event) -> None:
        conn.autocommit = False
        with _silenced():
            result = PgUpsert(
                conn=conn,
                tables=[table],
                staging_schema="incoming",
                base_schema=schema,
                do_commit=True,
            ).run()
        if not result.committed:
            raise RuntimeError(f"pg-upsert did not commit: {result}")

    return job


def pg_batch(lab: Lab, table: str, where: str, assign: str | None, **options: int) -> Job:
    """pg-batch, called in this process so that it does not pay for starting Python."""
    from pg_batch.pg_batch import execute
    from psycopg2.errors import QueryCanceled

    address = (lab.server.host, ROLE, lab.server.port, "", DATABASE)
    action = "update" if assign else "delete"

    def job(_conn: Connection, _stop: threading.Event) -> None:
        with _silenced(), contextlib.suppress(QueryCanceled):
            execute(*address, action, table, where, assign, no_confirm=True, **options)

    return job


def command(lab: Lab, arguments: Sequence[str]) -> Job:
    """A program that connects as the jobs' role, and gets Ctrl-C if it must stop early.

    Gives the peak memory of the program (`client_mb`) and of its backend (`backend_mb`).
    """
    env = lab.server.env(dbname=DATABASE, user=ROLE) | {"PGAPPNAME": "command"}

    def job(conn: Connection, stop: threading.Event) -> Figures:
        peaks = {"client_mb": 0.0, "backend_mb": 0.0}
        backends: list[int] = []
        with subprocess.Popen(
            arguments, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        ) as process:
            while not stop.is_set():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.communicate(timeout=0.1)
                    break
                if not backends or not all(map(psutil.pid_exists, backends)):
                    backends = _backends(conn)
                for key, pids in (("client_mb", [process.pid]), ("backend_mb", backends)):
                    peaks[key] = max([peaks[key], *map(_private_mb, pids)])
            process.send_signal(signal.SIGINT)
            errors = process.communicate()[1]
        if process.returncode and not stop.is_set():
            raise RuntimeError(f"{' '.join(arguments)} failed:\n{errors}")
        return peaks

    return job


def _backends(conn: Connection) -> list[int]:
    query = "SELECT pid FROM pg_stat_activity WHERE application_name = 'command'"
    with contextlib.suppress(psycopg.errors.QueryCanceled):  # the window has just ended
        return [pid for (pid,) in conn.execute(query)]
    return []


def _private_mb(pid: int) -> float:
    """Resident memory without shared pages, which for a backend are the server's buffers."""
    try:
        memory = psutil.Process(pid).memory_info()
    except psutil.NoSuchProcess:
        return 0.0
    return float(memory.rss - getattr(memory, "shared", 0)) / 2**20
