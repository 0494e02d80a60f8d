-- Feeding measurements to the decisions, and their results to the loop.

CREATE OR REPLACE FUNCTION pgthrottle._phase_writes(phase text)
RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT phase IN ('writing', 'sweeping', 'retrying', 'deleting', 'retrying deletes')
$$;

-- Sorting counts buckets, and the other phases rows.
CREATE OR REPLACE FUNCTION pgthrottle._first_size(phase text)
RETURNS float8 LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE phase WHEN 'sorting' THEN 1 WHEN 'checking' THEN 20000 WHEN 'scanning' THEN 4000 WHEN 'listing' THEN 2000 ELSE 100 END
$$;

CREATE OR REPLACE FUNCTION pgthrottle._fixed_size(o pgthrottle._options)
RETURNS int LANGUAGE sql IMMUTABLE AS $$ SELECT coalesce(o.chunk_size, CASE WHEN o.pacing = 'classic' THEN 1000 END) $$;

CREATE OR REPLACE FUNCTION pgthrottle._wake(r pgthrottle._runner)
RETURNS pgthrottle._runner LANGUAGE plpgsql AS $$
BEGIN
    r.pacing.model := pgthrottle._new_model();
    RETURN r;
END $$;

CREATE OR REPLACE FUNCTION pgthrottle._slice_ms(r pgthrottle._runner)
RETURNS float8 LANGUAGE sql IMMUTABLE AS $$ SELECT 100 $$;

CREATE OR REPLACE FUNCTION pgthrottle._observe_work(r pgthrottle._runner)
RETURNS pgthrottle._runner LANGUAGE sql AS $$ SELECT r $$;

CREATE OR REPLACE FUNCTION pgthrottle._observe_rest(r pgthrottle._runner, ms float8)
RETURNS pgthrottle._runner LANGUAGE sql AS $$ SELECT r $$;

CREATE OR REPLACE FUNCTION pgthrottle._pace_chunk(r pgthrottle._runner, work_ms float8,
    OUT runner pgthrottle._runner, OUT observed_ms float8, OUT sleep_ms float8)
LANGUAGE plpgsql AS $$
DECLARE
    o pgthrottle._options := r.options;
    law record;
BEGIN
    observed_ms := work_ms;
    r.run.target_ms := coalesce(o.target_ms, 200);
    r.pacing.model.size := pgthrottle._resize((r.pacing).model.size, r.chunk_span, work_ms, 30);
    SELECT * INTO law FROM pgthrottle.next_chunk_backoff(observed_ms, (r.run).ema_ms, (r.run).target_ms,
        coalesce(o.max_sleep_ms, 2000), coalesce(o.factor, 2), coalesce(o.alpha, 0.5));
    sleep_ms := law.sleep_seconds * 1000;
    r.run.ema_ms := law.new_ema_ms;
    r.wait := NULL;
    IF sleep_ms > 0 THEN
        r.wait := ROW('latency', format('chunks take %s ms against a budget of %s ms', round(law.new_ema_ms), round((r.run).target_ms)),
            clock_timestamp() + sleep_ms * interval '1 ms');
    END IF;
    runner := r;
END $$;
