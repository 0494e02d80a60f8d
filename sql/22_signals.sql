-- What any role can see of the other sessions.

CREATE OR REPLACE FUNCTION pgthrottle._in_flight(c pgthrottle._census, OUT sessions int, OUT jobs int)
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_stat_clear_snapshot();
    SELECT count(*) FILTER (WHERE pid <> ALL (c.jobs)), count(*) FILTER (WHERE pid = ANY (c.jobs) AND backend_xid IS NOT NULL)
    INTO sessions, jobs FROM pg_stat_get_activity(NULL)
    WHERE (backend_xid IS NOT NULL OR backend_xmin IS NOT NULL) AND usesysid IS NOT NULL AND datid IS NOT NULL
      AND pid <> pg_backend_pid() AND pid <> ALL (c.parked);
END $$;
