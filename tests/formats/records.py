"""Reads and writes the records of orders. A record is written once, by the release whose order it holds."""

import hashlib
import json
from pathlib import Path

HERE = Path(__file__).parent


def digest(value):
    """A short hash of plain JSON data."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


ORDER_OF_FILES = {"orders-v[12]*.json": 2, "orders-v3*.json": 3}  # states of version 1 have the order of version 2


def recorded(kind, order):
    """The records of one kind of case by name, from all files of one version of the order."""
    records = {}
    paths = [path for pattern, version in ORDER_OF_FILES.items() if version == order for path in HERE.glob(pattern)]
    for path in sorted(paths):
        for record in json.loads(path.read_text()):
            if record["kind"] == kind:
                assert record["name"] not in records, f"{path.name} records {record['name']!r} a second time"
                records[record["name"]] = record
    return records


def write_new(path, records):
    """Write one record per line, to a file that must not exist."""
    with open(path, "x") as file:
        file.write("[\n" + ",\n".join(map(json.dumps, records)) + "\n]\n")
