-- From a call to a runner: naming the job, claiming it, and choosing between resuming and a new run.

CREATE OR REPLACE FUNCTION pgthrottle._default_name(kind text, target text, path text)
RETURNS text LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT kind || ':' || pgthrottle._qualified(pgthrottle._table('target', target, path))
$$;

CREATE OR REPLACE FUNCTION pgthrottle.job_name(kind text, target text)
RETURNS text LANGUAGE sql AS $$
    SELECT pgthrottle._default_name(kind, target, pg_catalog.current_setting('search_path'))
$$;

COMMENT ON FUNCTION pgthrottle.job_name IS 'The name that a job gets when none is given, such as upsert:public.runways.';

CREATE OR REPLACE FUNCTION pgthrottle._own_job(job text)
RETURNS pgthrottle._my_job LANGUAGE plpgsql AS $$
DECLARE
    j pgthrottle._my_job;
    other name;
BEGIN
    SELECT * INTO j FROM pgthrottle._my_job WHERE name = job AND NOT dry;
    IF FOUND THEN
        RETURN j;
    END IF;
    other := (SELECT min(owner::text) FROM pgthrottle._my_switch WHERE name = job AND owner <> current_user);
    IF other IS NOT NULL THEN
        PERFORM pgthrottle._raise('TH007', format('job %s belongs to role %I', job, other),
            format('A job runs with its own role''s rights only: SET ROLE %I first.', other));
    END IF;
    RAISE USING ERRCODE = 'TH010', MESSAGE = format('role %I has no job named %s', current_user, quote_nullable(job)),
        HINT = 'SELECT job, owner FROM pgthrottle.status lists the jobs.';
END $$;

-- Takes the job's lock for this transaction, or says who has it.
CREATE OR REPLACE FUNCTION pgthrottle._claim(j pgthrottle._my_job)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    locked boolean := pg_try_advisory_xact_lock(7628404, j.id);
    latest pgthrottle._run := pgthrottle._latest_run(j.id);
BEGIN
    IF NOT locked OR (latest.state = 'running' AND j.definition ->> 'kind' <> 'loop' AND pgthrottle._is_running(j.id, latest.pid)) THEN
        PERFORM pgthrottle._raise('TH101',
            format('job %s is already running, in pid %s', j.name,
                coalesce(CASE WHEN latest.state = 'running' THEN latest.pid END, pgthrottle._holder(j.id), latest.pid)),
            format('Wait for it, or stop it with SELECT pgthrottle.cancel(%L).', j.name));
    END IF;
    PERFORM pgthrottle._hold(j.id);
END $$;

CREATE OR REPLACE FUNCTION pgthrottle._differences(saved jsonb, given jsonb, among text[] DEFAULT NULL)
RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT string_agg(format('%s was %s, and is now %s', k, coalesce((saved -> k)::text, 'not given'), coalesce((given -> k)::text, 'not given')), '; ' ORDER BY k)
    FROM jsonb_object_keys(saved || given) k WHERE saved -> k IS DISTINCT FROM given -> k AND coalesce(k = ANY (among), true)
$$;

-- Whether the job's last run is one to go on with.
CREATE OR REPLACE FUNCTION pgthrottle._can_resume(j pgthrottle._my_job, latest pgthrottle._run)
RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(NOT j.dry AND NOT j.cancelled AND (latest.state IN ('running', 'interrupted')
        -- After a verdict on the data, the user's repair may be anywhere, so an upsert starts anew.
        OR latest.state = 'failed' AND latest.rows_read > 0 AND latest.error_code NOT IN ('TH201', 'TH202')), false)
$$;

CREATE OR REPLACE FUNCTION pgthrottle._check_same_job(j pgthrottle._my_job, d pgthrottle._definition, restart boolean, rescheduling boolean)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    latest pgthrottle._run := pgthrottle._latest_run(j.id);
    changed text := pgthrottle._differences(j.definition, pgthrottle._stored(d));
    essential text := pgthrottle._differences(j.definition, pgthrottle._stored(d), '{kind,target,source,key,columns,assign,filter,archive_to}');
BEGIN
    IF changed IS NOT NULL AND j.schedule IS NOT NULL AND NOT rescheduling THEN
        PERFORM pgthrottle._raise('TH009', format('job %s is scheduled, with another definition', j.name),
            format('Name this call with job => ''...'', or first SELECT pgthrottle.unschedule(%L).', j.name), changed || '.');
    ELSIF essential IS NOT NULL AND NOT restart AND NOT j.dry AND NOT j.cancelled AND j.definition ->> 'kind' <> 'loop'
        AND (latest.state IN ('running', 'interrupted') OR latest.state = 'failed' AND latest.inserted + latest.updated + latest.deleted > 0) THEN
        PERFORM pgthrottle._raise('TH009', format('job %s is unfinished, with another definition', j.name),
            'Repeat the earlier call to finish it, pass restart => true to drop it, or name this call with job => ''...''.', essential || '.');
    END IF;
END $$;

CREATE OR REPLACE FUNCTION pgthrottle._check_repeat(r pgthrottle._runner)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    earlier record;
BEGIN
    SELECT run, updated INTO earlier FROM pgthrottle._my_run
    WHERE job_id = (r.run).job_id AND definition_hash = pgthrottle._work_hash(r.definition) AND (state = 'done' OR updated > 0)
    ORDER BY run DESC LIMIT 1;
    IF FOUND AND (r.definition).kind = 'update' AND NOT r.dry AND (r.options).repeat IS NOT TRUE THEN
        PERFORM pgthrottle._raise('TH008', format('run %s of job %s has already made this update, to %s rows', earlier.run, r.job, earlier.updated),
            'Pass repeat => true if updating them again is what you want.', 'Nothing was written.');
    END IF;
END $$;

CREATE OR REPLACE FUNCTION pgthrottle._runner_for(j pgthrottle._my_job, max_runtime interval)
RETURNS pgthrottle._runner LANGUAGE plpgsql AS $$
DECLARE
    r pgthrottle._runner := jsonb_populate_record(NULL::pgthrottle._runner, jsonb_build_object(
        'job', j.name, 'dry', j.dry, 'definition', j.definition, 'settings', j.settings, 'options', j.options,
        'opened', false, 'unmeasured', false, 'advanced', false, 'ended', false,
        'chunk_ms', 0, 'held_ms', 0, 'attempts', 0, 'lock_waits', 0, 'clean_rows', 0));
    timeout interval := current_setting('statement_timeout')::interval;
BEGIN
    r.run := pgthrottle._latest_run(j.id);
    r.run.job_id := j.id;
    r.noticed_at := clock_timestamp();
    r.rate_at := clock_timestamp();
    r.rate_rows := (r.run).rows_read;
    r.deadline := clock_timestamp() + max_runtime;
    r.timeout_at := statement_timestamp() + nullif(timeout, '0') - least(timeout / 5, '500 ms');
    RETURN r;
END $$;

-- Refusals come from here, before the job is saved. If a table is locked, the loop plans instead.
CREATE OR REPLACE FUNCTION pgthrottle._try_plan(r pgthrottle._runner)
RETURNS pgthrottle._plan LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgthrottle._adopt(r.settings);
    RETURN pgthrottle._plan_job(r);
EXCEPTION WHEN lock_not_available THEN
    RETURN NULL;
END $$;

CREATE OR REPLACE FUNCTION pgthrottle._take_over(r pgthrottle._runner)
RETURNS pgthrottle._runner LANGUAGE plpgsql AS $$
BEGIN
    UPDATE pgthrottle._my_run SET state = 'running', pid = pg_backend_pid(), token = gen_random_uuid(),
        reason = NULL, error = NULL, error_code = NULL, finished_at = NULL
    WHERE job_id = (r.run).job_id AND run = (r.run).run;
    r.run := pgthrottle._latest_run((r.run).job_id);
    r.progress := jsonb_populate_record(NULL::pgthrottle._progress, (r.run).progress);
    r.pacing := jsonb_populate_record(NULL::pgthrottle._pacing, (r.run).pacing);
    r.run.progress := NULL;
    r.run.pacing := NULL;
    RETURN r;
END $$;

CREATE OR REPLACE FUNCTION pgthrottle._close_run(j pgthrottle._my_job, dropped boolean)
RETURNS void LANGUAGE sql AS $$
    UPDATE pgthrottle._my_run SET finished_at = coalesce(finished_at, last_commit_at, started_at),
        state = CASE WHEN j.definition ->> 'kind' = 'loop' AND NOT j.cancelled THEN 'done'
            WHEN j.cancelled OR dropped THEN 'cancelled' ELSE 'interrupted' END
    WHERE job_id = j.id AND state IN ('running', 'interrupted')
      AND run = (SELECT max(run) FROM pgthrottle._my_run WHERE job_id = j.id);
    UPDATE pgthrottle._my_job SET cancelled = false WHERE id = j.id AND cancelled;
$$;

-- Starts or resumes the claimed job as it is saved now.
CREATE OR REPLACE FUNCTION pgthrottle._launch(job_id int, resume boolean, max_runtime interval)
RETURNS pgthrottle._runner LANGUAGE plpgsql AS $$
DECLARE
    j pgthrottle._my_job := (SELECT m FROM pgthrottle._my_job m WHERE id = job_id);
    r pgthrottle._runner := pgthrottle._runner_for(j, max_runtime);
BEGIN
    IF resume THEN
        r := pgthrottle._take_over(r);
    ELSE
        PERFORM pgthrottle._check_repeat(r), pgthrottle._close_run(j, dropped => true);
        r := pgthrottle._new_run(r);
    END IF;
    r.plan := pgthrottle._try_plan(r);
    RETURN pgthrottle._wake(r);
END $$;

CREATE OR REPLACE FUNCTION pgthrottle._resolve(d pgthrottle._definition, path text)
RETURNS pgthrottle._definition LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgthrottle._check_definition(d);
    IF d.kind = 'upsert' THEN
        d.source := pgthrottle._qualified(pgthrottle._table('source', d.source, path));
    END IF;
    d.target := pgthrottle._qualified(pgthrottle._table('target', d.target, path));
    IF d.archive_to IS NOT NULL THEN
        d.archive_to := pgthrottle._qualified(pgthrottle._table('archive_to', d.archive_to, path));
    END IF;
    RETURN d;
END $$;

-- Saves a call as a job, and claims it. Returns whether there is a run to go on with.
CREATE OR REPLACE FUNCTION pgthrottle._save_job(job text, is_dry boolean, d pgthrottle._definition, o pgthrottle._options,
    caller_settings jsonb, restart boolean, scheduling boolean, OUT job_id int, OUT resume boolean)
LANGUAGE plpgsql AS $$
DECLARE
    j pgthrottle._my_job;
BEGIN
    PERFORM pgthrottle._check_name('job', job), pgthrottle._check_options(o);
    INSERT INTO pgthrottle._my_job (name, dry, definition, settings, saved_options, options)
    SELECT job, is_dry, pgthrottle._stored(d), caller_settings, '{}', '{}'
    WHERE NOT EXISTS (SELECT FROM pgthrottle._my_job WHERE name = job AND dry = is_dry) ON CONFLICT DO NOTHING;
    SELECT * INTO j FROM pgthrottle._my_job WHERE name = job AND dry = is_dry;
    PERFORM pgthrottle._claim(j);
    SELECT * INTO STRICT j FROM pgthrottle._my_job WHERE id = j.id;
    PERFORM pgthrottle._check_same_job(j, d, restart, scheduling);
    job_id := j.id;
    resume := NOT restart AND pgthrottle._can_resume(j, pgthrottle._latest_run(j.id))
        AND pgthrottle._differences(j.definition, pgthrottle._stored(d), '{kind,target,source,key,columns,assign,filter,archive_to}') IS NULL;
    -- A one-off call leaves a schedule's options and settings as they are.
    UPDATE pgthrottle._my_job SET definition = pgthrottle._stored(d), options = pgthrottle._stored(o),
        saved_options = CASE WHEN schedule IS NULL OR scheduling THEN pgthrottle._stored(o) ELSE saved_options END,
        settings = CASE WHEN resume OR (schedule IS NOT NULL AND NOT scheduling) THEN settings ELSE caller_settings END
    WHERE id = j.id;
END $$;

CREATE OR REPLACE FUNCTION pgthrottle._launch_saved(j pgthrottle._my_job, max_runtime interval, resume_only boolean, keep_options boolean)
RETURNS pgthrottle._runner LANGUAGE plpgsql AS $$
DECLARE
    r pgthrottle._runner;
    latest pgthrottle._run;
BEGIN
    IF j.definition ->> 'kind' = 'loop' THEN
        PERFORM pgthrottle._raise('TH001', format('job %s is a loop of your own', j.name), 'Run that loop again.');
    END IF;
    PERFORM pgthrottle._claim(j);
    SELECT * INTO STRICT j FROM pgthrottle._my_job WHERE id = j.id;
    latest := pgthrottle._latest_run(j.id);
    IF resume_only AND (j.cancelled OR coalesce(latest.state, '') NOT IN ('running', 'interrupted')) THEN
        r.ended := true;
        RETURN r;
    END IF;
    UPDATE pgthrottle._my_job SET options = saved_options WHERE id = j.id AND NOT keep_options AND options <> saved_options;
    RETURN pgthrottle._launch(j.id, pgthrottle._can_resume(j, latest), max_runtime);
END $$;
