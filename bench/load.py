"""Loading a file: speed against psql, and the client's memory against the size of the file."""

from __future__ import annotations

import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path

from bench import contenders, tables, workloads
from bench.lab import Connection, Lab
from bench.model import Figures, Ref, Scene, Target, Trial
from bench.tables import Data
from pgthrottle import Interrupted, load

WIDE_ROWS_PER_MB = 2**20 / 1200


@contextmanager
def _csv(lab: Lab, data: Data) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="pgthrottle-bench-") as folder:
        path = Path(folder, "rows.csv")
        statement = f"COPY ({data.query()}) TO STDOUT (FORMAT csv, HEADER)"
        with path.open("wb") as file, lab.conn.cursor().copy(statement) as copy:
            file.writelines(copy)
        yield path


def _psql(lab: Lab, path: Path, target: str) -> list[str]:
    """The quickest plain way: the staging table is typed and unlogged."""
    return [
        str(lab.server.bindir / "psql"),
        "-X",
        "--set=ON_ERROR_STOP=1",
        f"--command=CREATE UNLOGGED TABLE trial.staging (LIKE {target})",
        f"--command=\\copy trial.staging FROM '{path}' (FORMAT csv, HEADER)",
        f"--command={contenders.upsert_sql('trial.staging', target)}",
        "--command=DROP TABLE trial.staging",
    ]


def _whole(lab: Lab, contender: str, data: Data, *, key_only: bool = False) -> Figures:
    """A command's whole run, the start of the program included."""
    target = tables.target(lab, key_only=key_only)
    with _csv(lab, data) as path:
        ours = [sys.executable, "-m", "pgthrottle", "load", str(path), target]
        job = contenders.command(lab, ours if contender == "load" else _psql(lab, path, target))
        figures = lab.measure(job, count=partial(tables.count, lab, target))
        if figures["rows"] != data.rows:
            raise RuntimeError(f"{contender} loaded {figures['rows']} of {data.rows} rows")
        return figures | {"file_mb": path.stat().st_size / 2**20}


def staging(lab: Lab, window: float, rate: float | None = None) -> Figures:
    """The first `window` seconds of a load, in which it stages. What follows is an upsert."""
    target = tables.target(lab)

    def job(conn: Connection, _stop: threading.Event) -> None:
        with suppress(Interrupted):
            load(conn, path, target, max_runtime=timedelta(seconds=window))

    def staged() -> int:
        left = "DELETE FROM pgthrottle._my_work RETURNING (note #>> '{checkpoint,rows}')::int"
        rows = sum(count or 0 for (count,) in lab.conn.execute(left))
        return rows or tables.count(lab, target)

    with _csv(lab, Data(lab.rows(workloads.LONG // 2))) as path:
        return lab.measure(job, count=staged, window=2 * window, rate=rate)


def _speed(lab: Lab) -> Iterator[Trial]:
    data = Data(lab.rows(500_000))
    yield Trial("all new", "psql", partial(_whole, lab, "psql", data), baseline=True)
    yield Trial("all new", "load", partial(_whole, lab, "load", data))


def _memory(lab: Lab) -> Iterator[Trial]:
    for variant, megabytes in (("100 MB", 100), ("1 GB", 1024)):
        data = Data(lab.rows(round(megabytes * WIDE_ROWS_PER_MB)), tables.WIDE)
        yield Trial(variant, "load", partial(_whole, lab, "load", data, key_only=True))


SCENES = [
    Scene(
        "file-speed",
        "Loading a CSV file into an idle server",
        _speed,
        {"seconds": "seconds", "rows_per_second": "rows/s", "wal_mb": "WAL MB"},
        [
            Target(
                "time / that of \\copy and one INSERT ON CONFLICT",
                Ref("all new", "load", "seconds"),
                "<=",
                1.5,
                over=Ref("all new", "psql", "seconds"),
            )
        ],
        rounds=3,
    ),
    Scene(
        "file-memory",
        "Loading 100 MB and 1 GB",
        _memory,
        {
            "file_mb": "file MB",
            "seconds": "seconds",
            "client_mb": "client MB",
            "backend_mb": "backend MB",
        },
        [
            Target(
                "client memory at 1 GB / at 100 MB",
                Ref("1 GB", "load", "client_mb"),
                "<=",
                1.1,
                over=Ref("100 MB", "load", "client_mb"),
            )
        ],
        rounds=1,
    ),
]
