-- What pacing remembers from chunk to chunk.

-- Automatic pacing's estimates. Only pure functions change them.
CREATE TYPE pgthrottle._model AS (
    size       float8,  -- rows for the next chunk
    typical_ms float8,  -- how long a chunk usually takes
    at_work    float8,  -- other sessions in flight while the job works
    at_rest    float8,  -- and while it rests
    rest_ratio float8,  -- rest owed per unit of work
    alone_ms   float8,  -- time since another session was last seen
    watched_ms float8   -- work behind the estimates
);

-- Which sessions not to count as live traffic.
CREATE TYPE pgthrottle._census AS (
    at timestamptz, transactions text[], parked int[], jobs int[]
);

CREATE TYPE pgthrottle._pacing AS (
    model      pgthrottle._model,
    census     pgthrottle._census,
    probed_at  timestamptz,
    mark_times timestamptz[],  -- when the WAL had reached each of mark_lsns
    mark_lsns  pg_lsn[],
    lag_at     timestamptz,
    lag_warned boolean,
    free_at    timestamptz,    -- when the caps allow the next chunk
    work_since timestamptz,
    work_lsn   pg_lsn
);
