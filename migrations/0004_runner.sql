-- The run loop's whole state.

CREATE TYPE pgthrottle._wait AS (cause text, reason text, until timestamptz);

CREATE TYPE pgthrottle._failure AS (code text, message text, detail text, hint text);

CREATE TYPE pgthrottle._runner AS (
    job         text,
    dry         boolean,
    definition  pgthrottle._definition,
    settings    jsonb,
    options     pgthrottle._options,
    plan        pgthrottle._plan,
    opened      boolean,
    run         pgthrottle._run,
    version     tid,
    progress    pgthrottle._progress,
    pacing      pgthrottle._pacing,
    -- The chunk that has been committed but not yet measured.
    unmeasured  boolean,
    chunk_phase text,
    chunk_span  bigint,
    chunk_rows  bigint,
    chunk_writes bigint,
    chunk_ms    float8,
    -- Setbacks.
    suspects    bigint,   -- the next so many rows hold one that fails
    ceiling     bigint,   -- a chunk size to grow back from
    clean_rows  bigint,
    attempts    int,
    lock_waits  int,
    write_limit bigint,
    -- Waiting.
    wait        pgthrottle._wait,
    resting_since timestamptz,
    held        pgthrottle._wait,  -- the last gate that held up the next chunk
    held_ms     float8,
    saved_at    timestamptz,
    noticed_at  timestamptz,
    rate_at     timestamptz,
    rate_rows   bigint,
    -- The end of this CALL.
    deadline    timestamptz,
    timeout_at  timestamptz,
    advanced    boolean,
    ended       boolean,
    failure     pgthrottle._failure
);
