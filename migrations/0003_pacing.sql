-- What pacing remembers from chunk to chunk.

-- Automatic pacing's estimates. Only pure functions change them.
CREATE TYPE pgthrottle._model AS (
    size       float8,  -- rows for the next chunk
    typical_ms float8,  -- how long a chunk usually takes
    fixed_ms   float8,  -- how long a chunk of one row takes
    write_ms   float8,  -- the most that a written row costs
    at_work    float8,  -- other sessions in flight as a chunk ends
    at_rest    float8,  -- and while the job sleeps
    late       float8,  -- the share of sleeps that end late, for want of a CPU
    prompt_ms  float8,  -- by how much a sleep overruns anyway
    rest_ratio float8,  -- sleep owed per unit of work
    alone_ms   float8,  -- time since another session was last seen
    clear_ms   float8   -- time since the job and another session last met at a lock
);

-- Which sessions not to count as live traffic.
CREATE TYPE pgthrottle._census AS (
    at timestamptz, transactions text[], parked int[], jobs int[], blocking boolean
);

CREATE TYPE pgthrottle._pacing AS (
    model      pgthrottle._model,
    census     pgthrottle._census,
    sampled_at timestamptz,
    mark_times timestamptz[],  -- when the WAL had reached each of mark_lsns
    mark_lsns  pg_lsn[],
    lag_at     timestamptz,
    lag_warned boolean,
    free_at    timestamptz,    -- when the caps allow the next chunk
    work_since timestamptz,
    work_lsn   pg_lsn
);
