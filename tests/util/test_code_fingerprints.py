"""A function's fingerprint changes with what it runs, and with nothing else."""

import os
import subprocess
import sys

import pytest

from shardmix.util.code_fingerprints import code_fingerprint


def fingerprint(source, module="filters"):
    names = {"__name__": module}
    exec(source, names)
    return code_fingerprint(names["f"])


EDITED = {
    "a constant": "def f(x): return x > {}",
    "a default": "def f(x, *, least={}): return x > least",
    "a global": "LEAST = {}\ndef f(x): return any(y > LEAST for y in x)",
    "a closure": "f = (lambda least: lambda x: x > least)({})",
    "the second lambda of a line": "g, f = lambda x: 0, lambda x: {}",
    "a helper": "a = lambda: {}\nb = lambda: a()\nc = lambda: b()\nd = lambda: c()\nf = lambda x: d() or f(x)",
    "a set": "WORDS = {{'a', 'b{}'}}\ndef f(x): return x in WORDS",
    "a nested list": "RULES = {{'a': [0, {}]}}\ndef f(x): return RULES[x]",
    "a long pattern": "import re\nP = re.compile('a' * 300 + '{}')\ndef f(x): return P.match(x)",
    "a path": "import pathlib\nP = pathlib.Path('model-{}')\ndef f(x): return P.read_text()",
    "an array": "import numpy\nW = numpy.zeros(5000)\nW[2500] = {}\ndef f(x): return W @ x",
    "weights": "import torch\nM = torch.nn.Linear(1, 1, False)\nM.weight.data.fill_({})\ndef f(x): return M(x)",
    "a partial": "import functools\nf = functools.partial(lambda x, y: x > y, y={})",
    "a cached helper": "import functools\n@functools.cache\ndef load(): return {}\ndef f(x): return load()",
    "a library's decorator": "import torch\n@torch.no_grad()\ndef f(x): return {}",
    "an object": "class C:\n def __call__(self, x): return self.n\nf = C()\nf.n = {}",
    "a property": "class B:\n n = property(lambda self: {})\nclass C(B):\n def f(self, x): return self.n\nf = C().f",
    "a cached call": "import functools\nclass C:\n __call__ = functools.cache(lambda self, x: {})\nf = C()",
    "a static method": "class C:\n @staticmethod\n def g(): return {}\ndef f(x): return C.g()",
    "an argument": "import argparse\nargs = argparse.Namespace(least={})\ndef f(x): return args.least",
    "a module's function": "import types\nm = types.ModuleType('helpers')\nm.g = lambda: {}\ndef f(x): return m.g()",
    "a named partial": "import functools as t\ng = lambda x, y: x > y\nf = t.update_wrapper(t.partial(g, y={}), g)",
    "a wrapping object": "import functools\nclass C: pass\nf = functools.update_wrapper(C(), len)\nf.n = {}",
    "what a pickle leaves out": "class C:\n __getstate__ = lambda self: None\nf = C()\nf.n = {}",
    "an object without a pickle": "import io\nf = io.BufferedReader(io.BytesIO())\nf.n = {}",
    "a table": "import pyarrow\nT = pyarrow.table(dict(a=[{}]))\ndef f(x): return T",
    "a read-only mapping": "import types\nR = types.MappingProxyType(dict(a={}))\ndef f(x): return R[x]",
    "a dict's keys": "WORDS = dict(a{}=0).keys()\ndef f(x): return x in WORDS",
    "a set's class": "class C(set):\n def f(self, x): return {}\nf = C().f",
    "a metaclass": "class M(type):\n def g(cls): return {}\nclass C(metaclass=M): pass\ndef f(x): return C.g()",
    "a model's default": "import pydantic\nclass C(pydantic.BaseModel):\n n: int = {}\ndef f(x): return C().n",
    "a getter": "import operator\nf = operator.itemgetter({})",
}


@pytest.mark.parametrize("source", EDITED.values(), ids=EDITED)
def test_an_edit_changes_it(source):
    assert fingerprint(source.format(1)) == fingerprint(source.format(1)) != fingerprint(source.format(2))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_the_weights_of_a_scripted_model_count_and_the_device_does_not():
    source = "import torch\nM = torch.nn.Linear(1, 1, False)\nM.weight.data.fill_({})\nD = torch.device('cuda', {})\n"
    source += "M = torch.jit.trace(M, torch.ones(1))\ndef f(x): return M(x.to(D))"
    first, other_rank, other_weights = (fingerprint(source.format(*numbers)) for numbers in [(1, 0), (1, 1), (2, 0)])
    assert first == other_rank != other_weights


def test_comments_other_code_and_the_module_name_do_not():
    source = "import argparse, threading\nargs = argparse.Namespace(least=1, rank={})\nlock = threading.Lock()\n"
    plain = source.format(0) + "def f(x):\n with lock:\n  return x > args.least"
    other = source.format(1) + "def g(): pass\n\ndef f(x):\n # a comment\n with lock:\n\n  return x>args.least"
    assert fingerprint(plain) == fingerprint(other, "__main__")


@pytest.mark.parametrize(
    "statement",
    ["import late.rules", "from late import rules", "from late.rules import LEAST", "from late.score import f"],
)
def test_a_file_that_is_imported_inside_the_function_counts(statement, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "late").mkdir()
    (tmp_path / "late/score.py").write_text("import late.score\ndef f():\n from .rules import LEAST")
    found = set()
    for least in (1, 2, 1):
        (tmp_path / "late/rules.py").write_text(f"LEAST = {least}")
        found.add(fingerprint(f"def f(x):\n {statement}"))
    assert len(found) == 2 and "late" not in sys.modules


def test_the_file_of_a_module_that_is_passed_around_counts(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    found = set()
    for least in (1, 2, 1):
        (tmp_path / "rules.py").write_text(f"LEAST = {least}")
        found.add(fingerprint("import types\nm = types.ModuleType('rules')\ndef f(x): return getattr(m, x)"))
    assert len(found) == 2


def test_it_is_the_same_in_every_process():
    source = """
import dataclasses, enum, logging
WORDS = {"a", "b", "c", ("d", 1), frozenset("efg")}
log = logging.getLogger("filters")
class Kind(enum.Enum):
    A = "a"
@dataclasses.dataclass
class Rule:
    kind: Kind = Kind.A
RULE = Rule()
RULE._original_object_hash = hash("salted")
def f(x): return log.info(x) or x in WORDS or x in {"h", "i", "j"} or RULE
"""
    script = f"{source}\nfrom shardmix.util.code_fingerprints import code_fingerprint\nprint(code_fingerprint(f))"
    found = set()
    for seed in ("1", "2"):
        found.add(subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}))
    assert len(found) == 1
