"""Streams a file into staging in paced batches, going on after those that are already there."""

import hashlib
import os
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import IO, TypeAlias

from pgthrottle.errors import Refused
from pgthrottle.jobs import OnProgress
from pgthrottle.load_staging import Staging, encode
from pgthrottle.readers import Batch
from pgthrottle.status import Status, status
from pgthrottle.throttle import Throttle

File: TypeAlias = str | os.PathLike[str] | IO[bytes]
"""A path, "-" for standard input, or a stream opened in binary mode."""

_REPORT_EVERY = 0.5


@dataclass
class Input:
    """An open file. `size` is known only for a regular one."""

    stream: IO[bytes]
    name: str
    size: int | None = None
    modified: int | None = None

    def check_unchanged(self) -> None:
        if self.size is not None:
            now = os.fstat(self.stream.fileno())
            if (now.st_size, now.st_mtime_ns) != (self.size, self.modified):
                raise Refused(
                    "the file changed while it was being read",
                    hint="Wait until it has been written completely, then load it again.",
                )


@contextmanager
def opened(file: File) -> Iterator[Input]:
    """Open a file for reading; a stream that the caller opened stays open."""
    if not isinstance(file, str | os.PathLike):
        yield Input(file, str(getattr(file, "name", "the input")))
    elif file == "-":
        yield Input(sys.stdin.buffer, "standard input")
    else:
        with ExitStack() as stack:
            try:
                stream = stack.enter_context(open(file, "rb"))
            except OSError as error:
                raise Refused(
                    f"cannot read {os.fspath(file)}: {error.strerror}",
                    hint="Name a file on this machine, or - for standard input.",
                ) from None
            facts = os.fstat(stream.fileno())
            size = facts.st_size if stat.S_ISREG(facts.st_mode) else None
            yield Input(stream, os.fspath(file), size, facts.st_mtime_ns)


@dataclass
class Copier:
    """Fills `staging`. `on_header` is called once its columns are settled, before any row."""

    source: Input
    read: Callable[[IO[bytes]], Iterator[Batch]]
    staging: Staging
    throttle: Throttle
    on_header: Callable[[], None]
    on_progress: OnProgress | None = None
    deadline: float = float("inf")
    _report_at: float = field(default_factory=lambda: time.monotonic() + _REPORT_EVERY)

    def run(self) -> Status | None:
        """Stage the whole file, or return the status at which time ran out."""
        stream = self.source.stream
        with ExitStack() as stack:
            if self.staging.checkpoint and not stream.seekable():
                # It must be read again from the start if it differs from what is staged.
                spool = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(stream, spool)
                spool.seek(0)
                stream = spool
            start = stream.tell() if self.staging.checkpoint else 0
            while True:
                try:
                    return self._copy(stream)
                except _Differs:
                    self.staging.start_over()
                    stream.seek(start)

    def _copy(self, stream: IO[bytes]) -> Status | None:
        # The digest is of the rows as sent, so it also tells when options or column types differ.
        staging, saved = self.staging, self.staging.checkpoint
        digest, batches, rows = hashlib.sha256(), 0, 0
        checkpoint: dict[str, object] = {}
        wrote = False
        for batch in self.read(stream):
            columns, data = list(batch.cells), encode(batch)
            digest.update(repr(columns).encode())
            digest.update(data)
            batches, rows = batches + 1, rows + len(batch.lines)
            checkpoint = {"batches": batches, "rows": rows, "digest": digest.hexdigest()}
            if batches <= saved.get("batches", 0):
                if batches == saved["batches"] and checkpoint["digest"] != saved["digest"]:
                    raise _Differs
            elif saved.get("complete"):
                raise _Differs
            elif not data:
                staging.append(columns, data, checkpoint)
                self.on_header()
            elif wrote and time.monotonic() > self.deadline:
                return replace(self._status(), state="interrupted", rows_read=0, pid=None)
            else:
                with self.throttle.chunk(len(batch.lines)):
                    staging.append(columns, data, checkpoint)
                wrote = True
                self._report()
        if batches < saved.get("batches", 0):
            raise _Differs
        self.source.check_unchanged()
        staging.append([], b"", checkpoint | {"complete": True})
        staging.end_loop()
        return None

    def _status(self) -> Status:
        loop = status(self.staging.conn, self.staging.loop)
        size = self.source.size
        return replace(
            loop,
            job=self.staging.job,
            kind="upsert",
            phase="staging",
            rows_read=self.staging.checkpoint["rows"],
            percent=min(100.0, 100 * self.source.stream.tell() / size) if size else None,
        )

    def _report(self) -> None:
        if self.on_progress and time.monotonic() > self._report_at:
            self.on_progress(self._status())
            self._report_at = time.monotonic() + _REPORT_EVERY


class _Differs(Exception):
    """The file is not the one whose rows are staged."""
