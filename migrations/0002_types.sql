-- The values that routines hand to each other. No table has a column of these types: what is
-- stored goes through jsonb, so a later migration can add an attribute freely.

CREATE TYPE pgthrottle._definition AS (
    kind text, target text,
    source text, key text[], columns text[], on_conflict text, duplicates text, order_by text,
    missing text,
    assign text, filter text, archive_to text
);

CREATE TYPE pgthrottle._options AS (
    pacing text, target_ms float8, chunk_size int, alpha float8, factor float8, max_sleep_ms float8,
    max_lag interval, ignore_standbys text[], max_rows_per_second float8, max_wal_per_second text,
    max_runtime interval, max_rejects bigint, max_missing float8, cascade boolean, repeat boolean
);

-- How to go through a table: by a unique index, or by ctid when `columns` is NULL.
CREATE TYPE pgthrottle._walk AS (
    relation  text,
    columns   text[],  -- quoted, with the index's collation
    types     text[],
    encoders  text[],  -- for format(): turns a value into a part of a position
    operators text[],  -- the schema of each column's comparison operators
    merged    boolean  -- ctids repeat, or a scan may not return them in order
);

-- Changes when any row is inserted, updated or deleted. `settled` counts rows older than the run.
CREATE TYPE pgthrottle._fingerprint AS (rows bigint, xmins bigint, settled bigint);

-- One chunk's rows: lo to hi, both included.
CREATE TYPE pgthrottle._span AS (
    lo text[], hi text[], rows bigint, final boolean, print pgthrottle._fingerprint
);

-- A job's statements. In them, pgthrottle._marker() stands for a chunk's condition.
CREATE TYPE pgthrottle._plan AS (
    phases         text[],
    summary        text,
    key_label      text,
    warnings       text[],
    signature      text,     -- a checkpoint holds only for a plan with the same signature
    walk           pgthrottle._walk,
    reader         text,     -- the source's rows, as a FROM item
    copy           text,     -- where a view or foreign table is copied to
    copy_row       text,
    hash_source    text,
    hash_target    text,
    order_repeats  text,
    rank_repeats   text,
    compare        text,
    compare_merged text,     -- set where both tables are indexed in the same order
    all_new        text,     -- tells from a chunk's range of keys that the target has none of them
    foresee        text,     -- a dry run's check of the rows that it would write
    insert_rows    text,
    insert_span    text,
    update_rows    text,
    update_direct  text,
    lock_rows      text,     -- set where a trigger may skip an update
    find_missing   text,
    delete_missing text,
    lock_missing   text,
    count_matches  text,
    change_rows    text,     -- throttled_update's or throttled_delete's statement
    archived       text[],   -- the target's columns, when that statement moves rows to an archive
    checks_change  boolean,  -- that statement returns (rows, faults)
    sequences      oid[],
    key_indexes    text[],
    skips_inserts  boolean,  -- a trigger may skip or alter a new row
    hides_rows     boolean,  -- row security applies to the target
    postpones      text[]    -- SQLSTATEs that a later row of the same job may cure
);

CREATE TYPE pgthrottle._cursor AS (phase text, after text[], bound text[], exhausted boolean);

CREATE TYPE pgthrottle._progress AS (
    at             pgthrottle._cursor,
    return_to      pgthrottle._cursor,  -- where to go on after an early check of the source
    pass           int,
    rechecks       int,      -- how often the present check has gone back to its start
    resumed        boolean,
    signature      text,
    storage        text,
    activity       bigint,
    first_xid      text,
    source_bound   text[],
    buckets        int,
    scanned        pgthrottle._fingerprint,
    walked         pgthrottle._fingerprint,
    checked        pgthrottle._fingerprint,
    copied         pgthrottle._fingerprint,
    target_rows    bigint,
    missing        bigint,
    repeats        bigint,
    conflicts      bigint,   -- keys that repeat with different values
    conflict       text,
    unreadable_key boolean,
    postponed      bigint,   -- the highest number in that queue
    round_helped   boolean,
    last_round     boolean,
    analyze_tried  boolean,
    stale_sequences jsonb
);
