"""torch's private names are used in one file."""

import re

import pytest

from tests.support.data import ROOT

pytestmark = pytest.mark.quick
PRIVATE = re.compile(r"\btorch(\.\w+)*\._|(?<!self)\._(shutdown_)?workers\b")


def test_only_one_file_names_them():
    source = ROOT / "src/shardmix"
    found = [path for path in source.rglob("*.py") if PRIVATE.search(path.read_text())]
    assert found == [source / "process/torch_internals.py"]
