"""A warmfs plugin that keeps files in a SQLite database, under the scheme "sqlite"."""

import os
import shutil
import sqlite3
import tempfile
import uuid
from contextlib import closing, contextmanager

from warmfs.errors import FileChangedError, TransientError
from warmfs.plugins import Backend, Capability, FileStat, Page, Plugin, PluginMetadata, Writer

SCHEMA = "CREATE TABLE IF NOT EXISTS files (path TEXT PRIMARY KEY, version TEXT, data BLOB)"
SELECT = "SELECT rowid, path, length(data), version FROM files"


class SQLiteWriter(Writer):
    def __init__(self, backend, request):
        self.backend, self.request = backend, request
        self.spool = tempfile.TemporaryFile()  # noqa: SIM115 (`abort` closes it)

    def write(self, data):
        self.spool.write(data)

    def commit(self):
        self.backend.retry.call(self.publish)
        self.spool.close()

    def abort(self):
        self.spool.close()

    def publish(self):
        path, expected = self.request.path, self.request.if_version
        with self.backend.transaction("IMMEDIATE") as db:
            _, current = find(db, path)
            if current and self.request.mode == "create":
                raise FileExistsError(path)
            if expected is not None and expected != (current and current.version):
                raise FileChangedError(path)
            row = (path, uuid.uuid4().hex, self.spool.seek(0, os.SEEK_END))
            rowid = db.execute("REPLACE INTO files VALUES (?, ?, zeroblob(?))", row).lastrowid
            self.spool.seek(0)
            with db.blobopen("files", "data", rowid) as blob:
                shutil.copyfileobj(self.spool, blob)


class SQLiteBackend(Backend):
    capabilities = Capability.WRITE | Capability.CONDITIONAL_WRITE
    writer_class = SQLiteWriter

    def __init__(self, database):
        self.database = os.path.realpath(database)

    def endpoint(self):
        return self.database

    @contextmanager
    def transaction(self, kind="DEFERRED"):
        # A connection for each call suits any thread, and a forked child.
        try:
            with closing(sqlite3.connect(self.database, isolation_level=None)) as db:
                db.execute(SCHEMA)
                db.execute(f"BEGIN {kind}")
                yield db
                db.commit()
        except sqlite3.Error as error:
            busy = getattr(error, "sqlite_errorname", "") == "SQLITE_BUSY"
            raise (TransientError if busy else OSError)(f"{self.database}: {error}") from error

    def stat(self, path, revision=None):
        with self.transaction() as db:
            if stat := find(db, path)[1]:
                return stat
        raise FileNotFoundError(path)

    def list(self, request):
        top = request.path and request.path + "/"
        query = f"{SELECT} WHERE path >= ?1 AND substr(path, 1, length(?1)) = ?1"
        entries = {}
        with self.transaction() as db:
            for _, path, size, version in db.execute(query, [top + request.prefix]):
                name, deeper, _ = path[len(top) :].partition("/")
                child = FileStat(top + name, is_dir=True)
                entries[name, deeper] = child if deeper else FileStat(path, size, version)
        return Page(list(entries.values()))

    def read(self, request, sink):
        with self.transaction() as db:
            rowid, stat = find(db, request.path)
            if request.version is not None and request.version != (stat and stat.version):
                raise FileChangedError(request.path)
            if stat is None:
                raise FileNotFoundError(request.path)
            sink.begin(stat)
            with db.blobopen("files", "data", rowid, readonly=True) as blob:
                if request.start < stat.size:
                    sink.write(blob[request.start : request.stop])

    def open_writer(self, request):
        return SQLiteWriter(self, request)

    def delete(self, path, revision=None):
        with self.transaction("IMMEDIATE") as db:
            if not db.execute("DELETE FROM files WHERE path = ?", [path]).rowcount:
                raise FileNotFoundError(path)


def find(db, path):
    row = db.execute(f"{SELECT} WHERE path = ?", [path]).fetchone()
    return (row[0], FileStat(*row[1:])) if row else (None, None)


plugin = Plugin(PluginMetadata("sqlite", "1.0.0"), {"sqlite": SQLiteBackend})
