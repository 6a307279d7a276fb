"""SQLite connections whose wait for a lock can be interrupted."""

import sqlite3
import time
from contextlib import closing
from typing import Any

BUSY_TIMEOUT_SECONDS = 0.1  # for each attempt within `lock_timeout`


class _RetryingConnection(sqlite3.Connection):
    """Retries a statement on a locked database, as SQLite's own wait defers signal handlers."""

    lock_timeout: float

    def execute(self, sql: str, parameters: Any = (), /) -> sqlite3.Cursor:
        deadline = time.monotonic() + self.lock_timeout
        while True:
            try:
                return super().execute(sql, parameters)
            except sqlite3.OperationalError as error:
                if error.sqlite_errorname != "SQLITE_BUSY" or time.monotonic() >= deadline:
                    raise


def connect_database(path: str, lock_timeout: float) -> closing[sqlite3.Connection]:
    """Connect in autocommit mode. `execute` waits up to `lock_timeout` seconds for a lock."""
    db = sqlite3.connect(
        path, timeout=BUSY_TIMEOUT_SECONDS, isolation_level=None, factory=_RetryingConnection
    )
    db.lock_timeout = lock_timeout
    return closing(db)
