"""Run the main job with the pgthrottle that is installed beside this Python."""

import json
import subprocess
import sys
from pathlib import Path

import pgthrottle
from pgthrottle.sandbox import Server

package = Path(pgthrottle.__file__).resolve().parent
assert package.is_relative_to(Path(sys.prefix).resolve()), f"{package} is not an installed copy"
assert (package / "py.typed").exists()
command = Path(sys.executable).with_name("pgthrottle")

with Server() as server:

    def run(*args):
        environment = server.env("app", "app")
        return subprocess.run(args, env=environment, stdout=subprocess.PIPE, check=True).stdout

    with server.connect() as admin:
        admin.execute("CREATE ROLE app LOGIN")
        admin.execute("CREATE DATABASE app OWNER app")
    with server.connect("app", "app") as conn:
        conn.execute("""
            CREATE TABLE t (id int PRIMARY KEY, v int);
            INSERT INTO t SELECT n, 0 FROM generate_series(1, 9000) n;
            CREATE TABLE s (id, v) AS SELECT n, (n % 10 = 0)::int FROM generate_series(1, 10000) n
        """)
        run(command, "install")
        run(server.bindir / "psql", "-X", "-c", "CALL throttled_upsert('s', 't')")
        counts = conn.execute(
            "SELECT inserted, updated, unchanged FROM pgthrottle.status"
        ).fetchall()
        assert counts == [(1000, 900, 8100)], counts
    run(command, "verify", "s", "t")
    assert json.loads(run(command, "upsert", "s", "t", "--json"))["unchanged"] == 10000
    run(command, "doctor")
    run(command, "uninstall")
    print(f"The main job works on PostgreSQL {server.version}.")
