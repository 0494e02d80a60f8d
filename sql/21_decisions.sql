-- Automatic pacing's decisions. Pure: numbers in, numbers out. docs/pacing.md explains them.

CREATE OR REPLACE FUNCTION pgthrottle._new_model()
RETURNS pgthrottle._model LANGUAGE sql IMMUTABLE AS $$
    SELECT 100::float8, NULL::float8, 0::float8, 0::float8, 0::float8, 9700::float8, 0::float8
$$;

CREATE OR REPLACE FUNCTION pgthrottle._goal_ms(m pgthrottle._model)
RETURNS float8 LANGUAGE sql IMMUTABLE AS $$ SELECT CASE WHEN m.alone_ms < 10000 THEN 8 ELSE 50 END $$;

CREATE OR REPLACE FUNCTION pgthrottle._resize(size float8, rows float8, work_ms float8, goal_ms float8)
RETURNS float8 LANGUAGE sql IMMUTABLE AS $$
    SELECT greatest(1, least(size * 2, 1e6, CASE WHEN rows < size / 2 AND work_ms < goal_ms THEN size ELSE rows * goal_ms / greatest(work_ms, 0.01) END))
$$;
