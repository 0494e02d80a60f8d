"""Scenes under steady live traffic: one job, four jobs, and a job on the traffic's own rows."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from functools import partial

from bench import contenders, load, tables, workloads
from bench.lab import WARM_UP, Lab
from bench.model import Figures, Ref, Scene, Target, Trial
from bench.tables import Data
from pgthrottle import traffic

COLUMNS = {
    **workloads.SPEED,
    **workloads.LATENCY,
    "p50_before": "p50 just before",
    "p90_before": "p90 just before",
    "live_tps": "live tps",
}
CHANGES = {"update": workloads.update, "delete": workloads.delete}


def protection(
    variant: str, contender: str, label: str, limits: Mapping[str, float]
) -> list[Target]:
    """Limits on percentiles of live latency, as multiples of those just before the job."""
    return [
        Target(
            f"live {key} / that with no job ({label})",
            Ref(variant, contender, key),
            "<=",
            limit,
            over=Ref(variant, contender, f"{key}_before"),
        )
        for key, limit in limits.items()
    ]


def _steady(percent: int, limits: Mapping[str, float], least_speed: float) -> Scene:
    busy = f"{percent}% load"
    jobs = {"automatic": "upsert"} | {f"automatic-{kind}": kind for kind in CHANGES}

    def trials(lab: Lab) -> Iterator[Trial]:
        rate = lab.capacity() * percent / 100
        upsert = partial(workloads.long_upsert, lab)

        def judged(measure: Callable[[float, float], Figures]) -> Figures:
            # Near saturation, latency is noisier and needs longer to measure.
            return measure(lab.window * (1 if percent < 50 else 8 / 3), rate)

        yield Trial(busy, "none", partial(judged, lab.no_job), baseline=True)
        for name in contenders.UPSERTS:
            if name == "automatic":
                yield Trial(busy, name, partial(judged, partial(upsert, name)))
            else:
                yield Trial(busy, name, partial(upsert, name, lab.window * 0.8, rate))
        if percent == 75:
            unindexed = partial(upsert, "automatic", indexed=False)
            yield Trial(busy, "automatic-unindexed", partial(judged, unindexed))
        yield Trial(busy, "load", partial(judged, partial(load.staging, lab)))
        yield Trial("idle", "automatic", partial(upsert, "automatic", lab.window / 2))
        for kind, workload in CHANGES.items():
            measure = partial(workload, lab, "automatic")
            yield Trial(busy, f"automatic-{kind}", partial(judged, measure))
            yield Trial("idle", f"automatic-{kind}", partial(measure, lab.window / 2))

    targets = []
    for name, kind in jobs.items():
        speed = partial(Ref, contender=name, figure="rows_per_second")
        targets += protection(busy, name, kind, limits)
        targets.append(
            Target(
                f"speed / its idle speed ({kind})", speed(busy), ">=", least_speed, speed("idle")
            )
        )
    targets += protection(busy, "load", "a file load, while it stages", limits)
    if percent == 75:
        targets += protection(busy, "automatic-unindexed", "start on an unindexed source", limits)
    title = f"The job starts under live traffic at {percent}% of capacity"
    return Scene(f"load-{percent}", title, trials, COLUMNS, targets)


def _together(lab: Lab, number: int, window: float, rate: float | None) -> Figures:
    source = tables.source(lab, Data(lab.rows(workloads.LONG)))
    targets = [tables.target(lab, name=f"target_{i}") for i in range(number)]
    jobs = [contenders.UPSERTS["automatic"](source, target) for target in targets]

    def counts() -> list[int]:
        return [tables.count(lab, target) for target in targets]

    figures = lab.measure(*jobs, count=lambda: sum(counts()), window=window, rate=rate)
    return figures | {"slowest": min(counts()) * number / max(1, figures["rows"])}


def _four_jobs(lab: Lab) -> Iterator[Trial]:
    rate = 0.75 * lab.capacity()
    for number, name in ((1, "one job"), (4, "four jobs")):
        yield Trial("75% load", name, partial(_together, lab, number, 5 * lab.window, rate), True)
        yield Trial("idle", name, partial(_together, lab, number, lab.window / 2, None), True)


# Two rows a little ahead of the job, the higher first: the order that invites a deadlock. Each
# client keeps to its own ids, so a row that it finds locked is locked by the job.
_TOUCH = f"""
    CREATE TABLE trial.frontier AS SELECT 0::bigint AS id;
    CREATE UNLOGGED TABLE trial.waits (ms float8, deadlock boolean);
    CREATE FUNCTION trial.touch(client int, ahead int) RETURNS void LANGUAGE plpgsql AS $$
    DECLARE
        low bigint := ((SELECT id FROM trial.frontier) + ahead) / {traffic.CLIENTS}
                      * {traffic.CLIENTS} + client;
        wanted bigint;
        since timestamptz;
    BEGIN
        FOREACH wanted IN ARRAY ARRAY[low + 2 * {traffic.CLIENTS}, low] LOOP
            PERFORM FROM trial.target WHERE id = wanted FOR NO KEY UPDATE SKIP LOCKED;
            since := CASE WHEN NOT FOUND THEN clock_timestamp() END;
            UPDATE trial.target SET visits = visits + 1 WHERE id = wanted;
            IF FOUND AND since IS NOT NULL THEN
                INSERT INTO trial.waits
                VALUES (extract(epoch FROM clock_timestamp() - since) * 1000, false);
            END IF;
        END LOOP;
    EXCEPTION WHEN deadlock_detected THEN
        INSERT INTO trial.waits VALUES (extract(epoch FROM clock_timestamp() - since) * 1000, true);
    END $$;
    ALTER TABLE trial.target ADD visits int NOT NULL DEFAULT 0;
    GRANT USAGE ON SCHEMA trial TO {traffic.ROLE};
    GRANT SELECT, INSERT, UPDATE ON ALL TABLES IN SCHEMA trial TO {traffic.ROLE}"""
_TOUCH_SCRIPT = "\\set ahead random(1, 20000)\nSELECT trial.touch(:client_id, :ahead);\n"
_CHANGED = "at > '2022-01-01'"


def _on_own_rows(lab: Lab, rate: float) -> Figures:
    rows = lab.rows(200_000)
    source = tables.source(lab, Data(rows, changed=1))
    target = tables.target(lab, Data(rows))
    job = contenders.UPSERTS["automatic"](source, target)
    lab.conn.execute(_TOUCH)
    with lab.traffic(rate, _TOUCH_SCRIPT) as live:
        time.sleep(WARM_UP)
        with lab.running(job) as run:
            while time.time() < run.started + lab.window and not run.wait(0.1):
                lab.admin.execute(f"""
                    UPDATE trial.frontier SET id = last.id FROM (
                        SELECT id FROM {target} WHERE {_CHANGED} ORDER BY at DESC LIMIT 1) last""")
    waits = [ms for (ms,) in lab.conn.execute("SELECT ms FROM trial.waits ORDER BY ms")]
    return {
        "rows_per_second": tables.count(lab, target, _CHANGED) / run.figures["seconds"],
        "waits": len(waits),
        "short_waits": sum(ms < 25 for ms in waits),
        "wait_p99": traffic.percentile(waits, 0.99) if waits else None,
        "deadlocks": tables.count(lab, "trial.waits", "deadlock"),
        **asdict(traffic.latency(live.requests, run.started, run.ended)),
    }


def _own_rows(lab: Lab) -> Iterator[Trial]:
    # These transactions write two rows of a table with three indexes: about twice the usual work.
    rate = 0.15 * lab.capacity()
    yield Trial("own rows", "automatic", partial(_on_own_rows, lab, rate))


_own = partial(Ref, "own rows", "automatic")

SCENES = [
    _steady(30, {"p90": 2.5}, least_speed=0.5),
    _steady(75, {"p50": 1.5, "p90": 2}, least_speed=0.05),
    Scene(
        "own-rows",
        "Live traffic updates the job's own rows",
        _own_rows,
        {
            "rows_per_second": "rows/s",
            "waits": "waits for the job",
            "wait_p99": "p99 of waits, ms",
            "deadlocks": "deadlocks lost",
            **workloads.LATENCY,
        },
        [
            Target(
                "share of waits under 25 ms (all rounds)",
                _own("short_waits"),
                ">=",
                0.99,
                over=_own("waits"),
                pooled=True,
            ),
            Target("deadlocks lost (all rounds)", _own("deadlocks"), "<=", 0, pooled=True),
        ],
    ),
    Scene(
        "four-jobs",
        "Four jobs at once",
        _four_jobs,
        {**workloads.SPEED, "slowest": "slowest / mean", **workloads.LATENCY},
        [
            Target(
                "live p90 / that with one job",
                Ref("75% load", "four jobs", "p90"),
                "<=",
                1.25,
                over=Ref("75% load", "one job", "p90"),
            ),
            Target(
                "slowest job's speed / the mean, under load",
                Ref("75% load", "four jobs", "slowest"),
                ">=",
                0.25,
            ),
            Target(
                "total speed / one job's, when idle",
                Ref("idle", "four jobs", "rows_per_second"),
                ">=",
                0.8,
                over=Ref("idle", "one job", "rows_per_second"),
            ),
        ],
    ),
]
