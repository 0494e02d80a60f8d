-- One chunk, and what follows when it fails on a row or on a lock.

CREATE OR REPLACE FUNCTION pgthrottle._step_size(r pgthrottle._runner)
RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    size float8 := (r.pacing).model.size;
BEGIN
    IF pgthrottle._phase_writes((r.progress).at.phase) THEN
        size := coalesce(pgthrottle._fixed_size(r.options),
            least(pgthrottle._learnt_size((r.pacing).model, (r.run).chunks), (r.options).max_rows_per_second / 10));
    END IF;
    RETURN greatest(1, least(size, r.ceiling, r.suspects / 2));
END $$;

-- A single row has failed on its data.
CREATE OR REPLACE FUNCTION pgthrottle._set_aside(r pgthrottle._runner, s pgthrottle._span, f pgthrottle._failure)
RETURNS pgthrottle._runner LANGUAGE plpgsql AS $$
DECLARE
    phase text := (r.progress).at.phase;
    deleting boolean := phase IN ('deleting', 'retrying deletes');
BEGIN
    IF phase = 'scanning' THEN
        -- The writing phase rejects it.
        r.progress.unreadable_key := true;
    ELSIF (r.progress).last_round IS NOT TRUE AND NOT r.dry AND (f.code = ANY ((r.plan).postpones)
        OR (deleting AND f.code = '23001' AND '23503' = ANY ((r.plan).postpones))) THEN
        r.progress.postponed := (r.progress).postponed + 1;
        INSERT INTO pgthrottle._my_queue (job_id, list, seq, entry)
        VALUES ((r.run).job_id, 'postponed', (r.progress).postponed, ARRAY[s.lo::text, s.hi::text]);
    ELSIF (r.definition).kind = 'upsert' AND NOT deleting THEN
        r := pgthrottle._reject_row(r, s, f);
    ELSE
        PERFORM pgthrottle._raise(f.code, f.message, 'Repair the cause and call again: the job goes on from this row.', f.detail);
    END IF;
    RETURN r;
END $$;

-- A unique violation on the key itself means that another session has just inserted it, unless it
-- persists: then a trigger alters the key, or a policy hides the row.
CREATE OR REPLACE FUNCTION pgthrottle._lost_race(r pgthrottle._runner, f pgthrottle._failure, constraint_name text)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    patience int := CASE WHEN (r.plan).hides_rows OR (r.plan).skips_inserts THEN 5 ELSE 50 END;
BEGIN
    IF f.code = 'TH900' AND r.attempts >= 50 THEN
        PERFORM pgthrottle._raise('42501', format('a row of %s can be read, but every write to it is ignored', (r.definition).target),
            'Check that its row security policies and triggers let this role change the row, and call again.');
    END IF;
    RETURN f.code = 'TH900' OR (f.code = '23505' AND coalesce(constraint_name = ANY ((r.plan).key_indexes), false) AND r.attempts < patience);
END $$;

-- A failing chunk is halved, and its good pieces committed, until one row is left. Sizes then grow
-- back from the distance to the last bad row, so the cost follows the bad rows, not the chunk size.
CREATE OR REPLACE FUNCTION pgthrottle._step(r pgthrottle._runner)
RETURNS pgthrottle._runner LANGUAGE plpgsql AS $$
DECLARE
    started timestamptz := clock_timestamp();
    phase text := (r.progress).at.phase;
    size bigint := pgthrottle._step_size(r);
    s pgthrottle._span;
    place text[];
    taken record;
    f pgthrottle._failure;
    constraint_name text;
BEGIN
    IF phase IN ('retrying', 'retrying deletes') THEN
        SELECT * INTO taken FROM pgthrottle._take_postponed(r);
        s := coalesce(taken.span, ROW(NULL, NULL, 0, true, NULL)::pgthrottle._span);
        place := ARRAY[taken.seq::text];
    ELSE
        s := pgthrottle._next_span(r, size);
        place := s.hi;
    END IF;
    r.chunk_span := s.rows;
    r.chunk_rows := 0;
    r.chunk_writes := 0;
    BEGIN
        IF s.rows > 0 THEN
            r := pgthrottle._act(r, s);
            r.progress.round_helped := phase IN ('retrying', 'retrying deletes');
        END IF;
        r.suspects := CASE WHEN r.suspects > s.rows THEN r.suspects - s.rows END;
        r.ceiling := CASE WHEN r.ceiling < 1e9 THEN r.ceiling * 2 END;
        r.clean_rows := r.clean_rows + s.rows;
    EXCEPTION
        WHEN SQLSTATE 'TH901' THEN
            r.pacing.model.size := least(r.write_limit, s.rows / 2);
            RETURN r;
        WHEN data_exception OR integrity_constraint_violation OR program_limit_exceeded OR SQLSTATE 'TH900' THEN
            IF NOT pgthrottle._phase_writes(phase) AND phase <> 'scanning' THEN
                RAISE;
            END IF;
            GET STACKED DIAGNOSTICS f.code = RETURNED_SQLSTATE, f.message = MESSAGE_TEXT, f.detail = PG_EXCEPTION_DETAIL,
                constraint_name = CONSTRAINT_NAME;
            IF s.rows > 1 OR pgthrottle._lost_race(r, f, constraint_name) THEN
                r.suspects := s.rows;
                r.attempts := r.attempts + (s.rows = 1)::int;
                r.chunk_ms := r.chunk_ms + pgthrottle._ms(clock_timestamp() - started);
                IF phase IN ('retrying', 'retrying deletes') THEN
                    INSERT INTO pgthrottle._my_queue (job_id, list, seq, entry)
                    VALUES ((r.run).job_id, 'postponed', place[1]::bigint, ARRAY[s.lo::text, s.hi::text]);
                END IF;
                RETURN r;
            END IF;
            r := pgthrottle._set_aside(r, s, f);
            r.suspects := NULL;
            r.ceiling := greatest(r.clean_rows / 2, 1);
            r.clean_rows := 0;
    END;
    r.attempts := 0;
    r.lock_waits := 0;
    r.chunk_phase := phase;
    r.run.chunk_size := least(size, 2147483647);
    r.run.last_commit_at := clock_timestamp();
    r.unmeasured := s.rows > 0;
    r.advanced := r.advanced OR (s.rows > 0 AND pgthrottle._phase_writes(phase));
    r := pgthrottle._advance(r, s, place);
    r.progress.at.exhausted := s.final;
    RETURN pgthrottle._save(r);
END $$;

-- Who holds what the job was waiting for. The wait is over, so this is a reconstruction: the
-- writer of the row that the error names, else the oldest strong locker of the tables involved.
CREATE OR REPLACE FUNCTION pgthrottle._blocker(r pgthrottle._runner, context text)
RETURNS int LANGUAGE plpgsql AS $$
DECLARE
    tables oid[] := pgthrottle._tree(to_regclass((r.definition).target)) || pgthrottle._tree(to_regclass((r.definition).archive_to));
    place tid := substring(split_part(context, E'\n', 1) FROM '\(\d+,\d+\)')::tid;
    writers xid[];
    part regclass;
BEGIN
    tables := tables || ARRAY(SELECT unnest(pgthrottle._tree(CASE WHEN conrelid = ANY (tables) THEN confrelid ELSE conrelid END))
        FROM pg_constraint WHERE contype = 'f' AND (conrelid = ANY (tables) OR confrelid = ANY (tables)));
    FOR part IN SELECT oid FROM pg_class WHERE oid = ANY (tables) AND relkind = 'r' AND place IS NOT NULL
        AND strpos(split_part(context, E'\n', 1), relname) > 0
    LOOP
        BEGIN
            writers := writers || (SELECT t.xmax FROM pgthrottle._read(format('SELECT xmax FROM ONLY %s WHERE ctid = $1[1]', part), '', ARRAY[place]) AS t(xmax xid));
        EXCEPTION WHEN insufficient_privilege OR lock_not_available THEN
            NULL;
        END;
    END LOOP;
    PERFORM pg_stat_clear_snapshot();
    RETURN (SELECT l.pid FROM pg_locks l LEFT JOIN pg_stat_get_activity(NULL) a USING (pid)
        WHERE l.pid <> pg_backend_pid() AND (l.transactionid = ANY (writers) AND l.granted
            OR l.database = (SELECT oid FROM pg_database WHERE datname = current_database()) AND l.locktype = 'relation'
            AND (l.relation = ANY (tables) AND l.mode NOT IN ('AccessShareLock', 'ShareUpdateExclusiveLock')
                OR l.relation = ANY (pgthrottle._tree(to_regclass((r.definition).source))) AND l.mode = 'AccessExclusiveLock'))
        ORDER BY l.locktype = 'transactionid' DESC, l.mode IN ('RowShareLock', 'RowExclusiveLock'), age(a.backend_xid) DESC NULLS LAST, l.pid
        LIMIT 1);
END $$;

-- Lets go, waits, and comes back with a smaller chunk, which gets past the rows that are free.
CREATE OR REPLACE FUNCTION pgthrottle._give_way(r pgthrottle._runner, f pgthrottle._failure, context text)
RETURNS pgthrottle._runner LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgthrottle._adopt(r.settings);
    r.lock_waits := r.lock_waits + 1;
    r.ceiling := greatest(CASE WHEN r.opened THEN pgthrottle._step_size(r) / 2 END, 1);
    r.pacing.model.clear_ms := 0;
    r.wait := ROW('lock',
        CASE WHEN f.code = '40001' THEN f.message
        ELSE 'a lock is held by ' || coalesce('pid ' || pgthrottle._blocker(r, context), 'another session') END,
        clock_timestamp() + least(500, 5 * 1.5 ^ least(r.lock_waits, 20)) * (0.5 + random()) * interval '1 ms');
    RETURN r;
END $$;
