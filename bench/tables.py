"""The benchmark's data: sources are built once, targets afresh for each trial."""

from __future__ import annotations

import zlib
from dataclasses import dataclass

from bench.lab import Lab

NARROW = "repeat(md5(i::text), 2)"  # a row of about 120 bytes
WIDE = "repeat(md5(i::text), 36)"  # about 1,200: too short to be compressed or moved out of line
COLUMNS = ("account", "at", "amount", "note")


@dataclass(frozen=True)
class Data:
    """Rows with ids from 1. In every `changed`-th row, `at` and `amount` have a later value."""

    rows: int
    note: str = NARROW
    changed: int | None = None

    def query(self) -> str:
        revision = f"(i % {self.changed} = 0)::int" if self.changed else "0"
        return f"""
            SELECT i::bigint AS id, abs(hashint4(i) % 100000) AS account,
                   timestamptz '2020-01-01 UTC' + (i + {revision} * 1e8) * interval '1 s' AS at,
                   i % 1000 + {revision} AS amount, {self.note} AS note
            FROM generate_series(1, {self.rows}) i"""


def source(lab: Lab, data: Data, *, indexed: bool = True) -> str:
    """The name of a staging table that holds `data`."""
    name = f"staging.rows_{zlib.crc32(repr((data, indexed)).encode()):08x}"
    if name not in lab.built:
        lab.conn.execute(f"CREATE TABLE {name} AS {data.query()}")
        if indexed:
            lab.conn.execute(f"ALTER TABLE {name} ADD PRIMARY KEY (id)")
        # Or the first contender to read it would pay for setting its hint bits.
        lab.conn.execute(f"VACUUM (FREEZE, ANALYZE) {name}")
        lab.admin.execute("CHECKPOINT")  # or it would be written out during a trial
        lab.built.add(name)
    return name


def target(
    lab: Lab, data: Data | None = None, *, name: str = "target", key_only: bool = False
) -> str:
    """A new table, empty or holding `data`, with a primary key and two more indexes."""
    table = f"trial.{name}"
    rows = source(lab, data or Data(0))
    lab.conn.execute(f"CREATE TABLE {table} AS TABLE {rows}")
    lab.conn.execute(f"ALTER TABLE {table} ADD PRIMARY KEY (id)")
    if not key_only:
        lab.conn.execute(f"CREATE INDEX ON {table} (account); CREATE INDEX ON {table} (at)")
    if data:
        lab.conn.execute(f"VACUUM ANALYZE {table}")
    return table


def count(lab: Lab, table: str, condition: str = "true") -> int:
    return int(lab.value(f"SELECT count(*) FROM {table} WHERE {condition}"))
