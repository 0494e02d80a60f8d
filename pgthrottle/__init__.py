"""Self-throttling upserts, updates and deletes for live Postgres tables."""

from contextlib import suppress

from pgthrottle.control import (
    cancel,
    forget,
    pause,
    pause_all,
    resume,
    resume_all,
    tune,
    unschedule,
)
from pgthrottle.errors import (
    AlreadyRunning,
    Cancelled,
    ConnectionFailed,
    Error,
    Interrupted,
    NotInstalled,
    Refused,
)
from pgthrottle.health import Problem, check
from pgthrottle.jobs import delete, run, update, upsert
from pgthrottle.status import Reject, Status, rejects, status
from pgthrottle.throttle import Chunk, Throttle
from pgthrottle.verify import Difference, Verification, verify

with suppress(ImportError):
    from pgthrottle.install import install, uninstall
with suppress(ImportError):
    from pgthrottle.doctor import doctor
with suppress(ImportError):
    from pgthrottle.load import load
with suppress(ImportError):
    from pgthrottle.report import report

__all__ = [
    "AlreadyRunning",
    "Cancelled",
    "Chunk",
    "ConnectionFailed",
    "Difference",
    "Error",
    "Interrupted",
    "NotInstalled",
    "Problem",
    "Refused",
    "Reject",
    "Status",
    "Throttle",
    "Verification",
    "cancel",
    "check",
    "delete",
    "doctor",
    "forget",
    "install",
    "load",
    "pause",
    "pause_all",
    "rejects",
    "report",
    "resume",
    "resume_all",
    "run",
    "status",
    "tune",
    "uninstall",
    "unschedule",
    "update",
    "upsert",
    "verify",
]
