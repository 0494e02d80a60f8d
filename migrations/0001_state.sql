-- Jobs, checkpoints and history. Tables and roles are named as text, so that state survives
-- a dropped table and a restore.

CREATE TABLE pgthrottle._job (
    id            int GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    owner         name NOT NULL DEFAULT current_user,
    name          text NOT NULL,
    dry           boolean NOT NULL DEFAULT false,
    definition    jsonb NOT NULL,
    settings      jsonb NOT NULL,
    saved_options jsonb NOT NULL,  -- what run() and the schedule use
    options       jsonb NOT NULL,  -- what the latest CALL uses
    paused        boolean NOT NULL DEFAULT false,
    cancelled     boolean NOT NULL DEFAULT false,
    schedule      text,
    due_since     timestamptz,     -- a scheduled start whose run has not ended yet
    served_at     timestamptz,     -- when a starting tick last ended a run
    created_at    timestamptz NOT NULL DEFAULT now(),
    UNIQUE (owner, name, dry),
    UNIQUE (id, owner)
);

-- A run's row is rewritten twice per chunk. While another session holds an old snapshot, its
-- versions pile up, and a unique index or a foreign key to it would visit them all. So it has
-- neither, and the runner addresses it by ctid.
CREATE TABLE pgthrottle._run (
    job_id          int NOT NULL,
    owner           name NOT NULL DEFAULT current_user,
    run             int NOT NULL,
    update_hash     text,          -- tells one update from another, for `repeat`
    state           text NOT NULL DEFAULT 'running',
    phase           text NOT NULL DEFAULT 'starting',
    reason          text,
    pid             int,
    token           uuid,          -- fences off a runner that has been replaced
    started_at      timestamptz NOT NULL DEFAULT clock_timestamp(),
    last_commit_at  timestamptz,
    finished_at     timestamptz,
    rows_expected   bigint,
    rows_read       bigint NOT NULL DEFAULT 0,
    inserted        bigint NOT NULL DEFAULT 0,
    updated         bigint NOT NULL DEFAULT 0,
    unchanged       bigint NOT NULL DEFAULT 0,
    duplicates      bigint NOT NULL DEFAULT 0,
    rejected        bigint NOT NULL DEFAULT 0,
    deleted         bigint NOT NULL DEFAULT 0,
    chunks          bigint NOT NULL DEFAULT 0,
    slept_ms        float8 NOT NULL DEFAULT 0,
    rows_per_second float8,
    ema_ms          float8,
    target_ms       float8,
    chunk_size      int,
    caps            text,          -- the hard caps that its last chunk was charged against
    error           text,
    error_code      text,
    progress        jsonb,         -- the checkpoint: a pgthrottle._progress
    pacing          jsonb,         -- what pacing has learnt: a pgthrottle._pacing
    FOREIGN KEY (job_id, owner) REFERENCES pgthrottle._job (id, owner) ON DELETE CASCADE
);
CREATE INDEX ON pgthrottle._run (job_id, run);
ALTER TABLE pgthrottle._run REPLICA IDENTITY FULL;

CREATE TABLE pgthrottle._chunk (
    owner          name NOT NULL DEFAULT current_user,
    job_id         int NOT NULL,
    run            int NOT NULL,
    chunk          bigint NOT NULL,
    at             timestamptz NOT NULL,
    phase          text NOT NULL,
    rows_read      bigint NOT NULL,
    chunk_size     int,
    work_ms        float8 NOT NULL,
    observed_ms    float8 NOT NULL,
    ema_ms         float8 NOT NULL,
    target_ms      float8 NOT NULL,
    sleep_ms       float8 NOT NULL,
    wait_ms        float8 NOT NULL,
    cause          text,
    reason         text,
    total_rows     bigint NOT NULL,
    total_slept_ms float8 NOT NULL,
    PRIMARY KEY (job_id, run, chunk, owner)
);

CREATE TABLE pgthrottle._reject (
    id       bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    owner    name NOT NULL DEFAULT current_user,
    job_id   int NOT NULL,
    run      int NOT NULL,
    data     jsonb NOT NULL,
    sqlstate text NOT NULL,
    message  text NOT NULL
);
CREATE INDEX ON pgthrottle._reject (job_id, run);

-- Source rows that lose to another row with the same key.
CREATE TABLE pgthrottle._duplicate (
    owner  name NOT NULL DEFAULT current_user,
    job_id int NOT NULL,
    tid    tid NOT NULL,
    rel    oid NOT NULL,
    PRIMARY KEY (job_id, tid, rel, owner)
);

-- Work for a later phase: keys to delete ('missing'), and rows to try again ('postponed').
CREATE TABLE pgthrottle._queue (
    owner  name NOT NULL DEFAULT current_user,
    job_id int NOT NULL,
    list   text NOT NULL,
    seq    bigint NOT NULL,
    entry  text[] NOT NULL,
    PRIMARY KEY (job_id, list, seq, owner)
);

-- Key hashes by bucket: with tids for the source, with keys for the target. A crash empties
-- this table; each run keeps a row in bucket -1 to notice that.
CREATE UNLOGGED TABLE pgthrottle._hashes (
    owner  name NOT NULL DEFAULT current_user,
    job_id int NOT NULL,
    bucket int NOT NULL,
    rel    oid,
    hashes bigint[],
    tids   tid[],
    keys   text[]
);
CREATE INDEX ON pgthrottle._hashes (job_id, bucket);
ALTER TABLE pgthrottle._hashes
    ALTER hashes SET STORAGE EXTERNAL, ALTER tids SET STORAGE EXTERNAL, ALTER keys SET STORAGE EXTERNAL;

-- Each row owns an unlogged all-text table, pgthrottle._work_<id>.
CREATE TABLE pgthrottle._work (
    id      bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    owner   name NOT NULL DEFAULT current_user,
    label   text NOT NULL,
    columns text[] NOT NULL,
    note    jsonb,
    UNIQUE (owner, label)
);

CREATE TABLE pgthrottle._ema (
    owner  name NOT NULL DEFAULT current_user,
    name   text NOT NULL,
    ema_ms float8,
    PRIMARY KEY (owner, name)
);
