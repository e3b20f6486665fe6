"""Temporary tables on disk, so that memory does not grow with the data."""

import json
import sqlite3
import zlib
from typing import Any


def open_scratch(tables: str) -> sqlite3.Connection:
    """SQLite unlinks the file at once, so even a killed process leaves nothing behind."""
    database = sqlite3.connect("", check_same_thread=False)
    database.executescript(f"PRAGMA journal_mode = OFF; {tables}")
    return database


def packed(value: Any) -> bytes:
    return zlib.compress(json.dumps(value, default=str).encode(), 1)


def unpacked(stored: bytes) -> Any:
    return json.loads(zlib.decompress(stored))
