"""Hashes a function by what it runs, so that cached results are dropped when it is edited.

The hash is of bytecode, since a source file may have changed since it was imported. It is the same
in every process of one minor version of Python. It does not change with comments, with the
function's place in its file, or with the name of its module.
"""

import contextlib
import copyreg
import dis
import functools
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128_hexdigest

_ATOMS = frozenset({type(None), type(...), bool, int, float, complex, str, bytes})
_MOST_DEPTH = 120  # Python's stack has room for several frames for each level
_MOST_FILES = 200  # of a function's imports, since a large library may be installed as editable
_LOADS_OF_VARIABLES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_LOADS_OF_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_PICKLE_PROTOCOL = 4
_SPECIAL_CLASS_DATA = ("__pydantic_fields__",)  # other such names say where a class stands


class SaltedHashError(Exception):
    """The function that the message names calls `hash`, which differs between processes."""


class _SourceFile(NamedTuple):
    path: Path
    package: str  # which its relative imports start from


def code_fingerprint(function: Any) -> str:
    """Hash a callable, and the functions, classes and values that it uses.

    The user's code is followed: that of the callable's own package, and all that is not installed.
    A library's functions and classes count by their names, and objects by what they would pickle.

    Raises:
        SaltedHashError: Code of the callable's own package calls `hash`, and no seed is set for it.
    """
    return _Hasher(_package_of_callable(function)).of(function)


class _Hasher:
    """Hashes a graph of objects.

    Args:
        package: A package that is followed even if it is installed.
    """

    def __init__(self, package: str) -> None:
        self._is_installed = functools.cache(_is_installed)
        self._package = package
        self._known: dict[int, tuple[Any, str]] = {}  # by id. The object keeps its id in use
        self._depth = 0

    def of(self, value: Any) -> str:
        if type(value) in _ATOMS:
            return _hash(value)
        if id(value) in self._known:
            return self._known[id(value)][1]
        if self._depth == _MOST_DEPTH:
            return type(value).__qualname__
        self._known[id(value)] = value, "a cycle"
        self._depth += 1
        try:
            hashed = _hash(self._parts(value))
        finally:
            self._depth -= 1
        self._known[id(value)] = value, hashed
        return hashed

    def _each(self, values: Iterable[Any]) -> list[Any]:
        """Hash some values. Plain ones stay as they are, so that millions take little time."""
        return [value if type(value) in _ATOMS else [self.of(value)] for value in values]

    def _parts(self, value: Any) -> object:
        """Describe a value by plain ones, and by the hashes of what it holds."""
        kind = type(value)
        if kind in (tuple, list):
            return kind.__name__, self._each(value)
        if kind is dict:
            return self._each(value), self._each(value.values())
        if isinstance(value, set | frozenset):  # their order differs between processes
            return self.of(kind), sorted(map(repr, self._each(value)))
        if kind is FunctionType:
            return self._of_function(value)
        if kind is MethodType:
            return self._each([value.__func__, value.__self__])
        if kind is CodeType:
            return self._of_code(value)
        if isinstance(value, type):
            return self._of_class(value)
        if isinstance(value, ModuleType):
            return self._of_module(value)
        return self._of_object(value)

    def _of_module(self, module: ModuleType) -> object:
        """Describe a module that is passed around, so that any part of it may be used."""
        name = module.__name__
        return name, [] if name == "__main__" else self._texts_of(self._files_of(name))

    def _of_function(self, function: FunctionType) -> object:
        code = function.__code__
        enclosed = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            with contextlib.suppress(ValueError):  # the variable has no value yet
                enclosed[name] = cell.cell_contents
        if not self._is_followed(function.__globals__.get("__name__")):
            # A library's decorator has the user's function in its closure.
            return function.__module__, function.__qualname__, self._each(enclosed.values())

        variables = {"hash": hash} | function.__globals__ | enclosed
        used: list[Any] = []
        for block in _code_blocks(code):
            used += self._variables_in(_instructions_of(block), variables)
        if function.__name__ != "__hash__" and any(value is hash for value in used):
            used.append(self._salt_in(function))
        package = function.__globals__.get("__package__")
        imported = self._texts_of(self._files_imported_by(code, package))
        settings = [function.__defaults__, function.__kwdefaults__, vars(function)]
        return self._each([code, *settings, *used]), imported

    def _salt_in(self, function: FunctionType) -> str | None:
        """Return what decides the results of `hash` in a function, or refuse it if chance does."""
        if _package_of_callable(function) != self._package:
            return None  # a library that is installed in editable mode
        seed = os.environ.get("PYTHONHASHSEED", "")
        if not seed.isdecimal():
            raise SaltedHashError(function.__qualname__)
        return seed

    def _of_code(self, code: CodeType) -> object:
        arguments = code.co_argcount, code.co_kwonlyargcount, code.co_flags
        names = code.co_names, code.co_varnames, code.co_freevars
        return code.co_code, code.co_exceptiontable, arguments, names, self._each(code.co_consts)

    def _variables_in(
        self, instructions: list[dis.Instruction], variables: Mapping[str, Any]
    ) -> Iterator[Any]:
        """Yield the global and enclosed values that code reads.

        Of ``helpers.score`` or ``args.threshold`` it is only that attribute.
        """
        for position, instruction in enumerate(instructions):
            if instruction.opname not in _LOADS_OF_VARIABLES or instruction.argval not in variables:
                continue
            value = variables[instruction.argval]
            for following in instructions[position + 1 :]:
                if following.opname not in _LOADS_OF_ATTRIBUTES:
                    break
                attributes = self._attributes_of(value)
                if following.argval not in attributes:
                    break
                value = attributes[following.argval]
            yield value

    def _attributes_of(self, value: Any) -> Mapping[str, Any]:
        """Return the attributes that can be followed alone, without the value that has them."""
        if isinstance(value, ModuleType):
            return vars(value) if self._is_followed(value.__name__) else {}
        if isinstance(value, type):
            return {}
        return _instance_variables(value)

    def _files_imported_by(self, code: CodeType, package: str | None) -> Iterator[_SourceFile]:
        """Yield the user's files that code imports as it runs."""
        for instructions in map(_instructions_of, filter(_has_import, _code_blocks(code))):
            for position, instruction in enumerate(instructions):
                if instruction.opname != "IMPORT_NAME":
                    continue
                level, members = (each.argval for each in instructions[position - 2 : position])
                with contextlib.suppress(ImportError, ValueError):
                    module = importlib.util.resolve_name("." * level + instruction.argval, package)
                    yield from self._files_of(module, members or ())

    def _files_of(self, module: str, members: Iterable[str] = ()) -> list[_SourceFile]:
        return _files_of_import(module, members) if self._is_followed(module) else []

    def _texts_of(self, files: Iterable[_SourceFile]) -> list[str]:
        """Return the hashes of some source files, and of the user's files that those import."""
        hashes: dict[Path, str] = {}
        waiting = list(files)
        while waiting and len(hashes) < _MOST_FILES:
            path, package = waiting.pop(0)
            if path in hashes:
                continue
            with contextlib.suppress(OSError, SyntaxError, ValueError):  # importing it will fail
                text = path.read_bytes()
                hashes[path] = _hash(text)
                waiting += self._files_imported_by(compile(text, path, "exec"), package)
        return list(hashes.values())

    def _of_class(self, kind: type) -> object:
        if not self._is_followed(kind.__module__):
            return kind.__module__, kind.__qualname__
        members = {
            name: member
            for name, member in vars(kind).items()
            if callable(member) or not name.startswith("__") or name in _SPECIAL_CLASS_DATA
        }
        return kind.__qualname__, self._each([type(kind), kind.__bases__, members])

    def _of_object(self, value: Any) -> object:
        kind = type(value)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return str(value.dtype), value.shape, xxh3_128_hexdigest(value.tobytes())
        if isinstance(value, staticmethod | classmethod):
            return self._each([kind, value.__func__])
        if isinstance(value, property):
            return self.of(value.fget)
        if isinstance(value, functools.cached_property):
            return self.of(value.func)
        variables = _instance_variables(value)
        is_users = self._is_followed(kind.__module__)
        if "__wrapped__" in variables and not (is_users or isinstance(value, functools.partial)):
            return self._each([kind, variables["__wrapped__"]])  # as functools.cache leaves it
        try:
            content = _torch_content(value) or _pickled_content(value)
        except Exception:  # such as an open file, or a model that a library holds in C
            content = _visible_content(value)
        # The user's class may leave out of its pickle what it goes by.
        return self._each([kind, content, _without_hashes(variables) if is_users else None])

    def _is_followed(self, module: object) -> bool:
        if not isinstance(module, str | None):  # as in Cython's metaclass
            return False
        package = (module or "").partition(".")[0]
        if package == "shardmix":
            return False
        return package == self._package or not self._is_installed(package)


def _hash(parts: object) -> str:
    data = parts if type(parts) is bytes else repr(parts).encode("utf-8", "backslashreplace")
    return xxh3_128_hexdigest(data)


def _instance_variables(value: Any) -> dict[str, Any]:
    """Return an object's `__dict__`, without running any code of its class."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}


def _torch_content(value: Any) -> list[Any] | None:
    """Describe those of torch's objects whose pickles do not serve, and return None for others."""
    torch = sys.modules.get("torch")
    if torch is None:
        return None
    if isinstance(value, torch.device):  # each rank has another
        return ["a device"]
    if isinstance(value, torch.jit.ScriptModule):  # it has no pickle
        return [value.state_dict(), [getattr(part, "code", None) for part in value.modules()]]
    if not isinstance(value, torch.Tensor):  # its pickle has an address in memory
        return None
    as_bytes = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return [str(value.dtype), tuple(value.shape), xxh3_128_hexdigest(as_bytes)]


def _pickled_content(value: Any) -> list[Any]:
    """Return what pickle would store of an object."""
    reduce = copyreg.dispatch_table.get(type(value))
    reduced = reduce(value) if reduce else value.__reduce_ex__(_PICKLE_PROTOCOL)
    if isinstance(reduced, str):  # the name of a global
        return [reduced]
    parts = [list(part) if isinstance(part, Iterator) else part for part in reduced]
    if len(parts) > 2 and type(parts[2]) is dict:
        parts[2] = _without_hashes(parts[2])
    return parts


def _visible_content(value: Any) -> list[Any]:
    """Return what an object without a pickle shows, such as the items of a read-only mapping."""
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, Collection) and type(value).__module__ == "builtins":  # a dict's view
        return list(value)
    return [_without_hashes(_instance_variables(value))]


def _without_hashes(attributes: dict[Any, Any]) -> dict[Any, Any]:
    return {name: item for name, item in attributes.items() if not _is_hash(name, item)}


def _is_hash(attribute: Any, value: Any) -> bool:
    """Tell whether an attribute keeps a result of `hash`, which differs between processes.

    Every model of transformers has one in its `generation_config`.
    """
    return type(value) is int and str(attribute).startswith("_") and str(attribute).endswith("hash")


def _code_blocks(code: CodeType) -> Iterator[CodeType]:
    """Yield a function's code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_blocks(constant)


def _instructions_of(block: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(block) if each.opname != "EXTENDED_ARG"]


def _has_import(block: CodeType) -> bool:
    """Look at the bytes, which is far quicker than listing the instructions."""
    return dis.opmap["IMPORT_NAME"] in block.co_code[::2]


def _package_of_callable(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    package = (getattr(function, "__module__", None) or "").partition(".")[0]
    return "" if package in sys.stdlib_module_names else package


def _location_of(package: str) -> Path | None:
    """Return the file of a top-level module or the folder of a package, without importing it."""
    with contextlib.suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(package):
            place = next(iter(spec.submodule_search_locations or ()), spec.origin)
            return Path(place) if place else None
    return None


def _is_installed(package: str) -> bool:
    """Tell whether a top-level package is Python's, or was installed in any but editable mode."""
    location = None if package in ("", "__main__") else _location_of(package)
    if location is None or not location.is_absolute():
        return package != "__main__" and package in sys.stdlib_module_names
    is_in_site = not {"site-packages", "dist-packages"}.isdisjoint(location.parts)
    return is_in_site or location.is_relative_to(sysconfig.get_path("stdlib"))


def _files_of_import(module: str, members: Iterable[str]) -> list[_SourceFile]:
    """Return the source files of a module, its packages, and its `members` that are modules."""
    parts = module.split(".")
    location = _location_of(parts[0])
    if location is None:
        return []
    names = [parts[:length] for length in range(1, len(parts) + 1)]
    names += [[*parts, member] for member in members]
    top = location if location.is_dir() else location.with_suffix("")
    files = []
    for name in names:
        stem = top.joinpath(*name[1:])
        files.append(_SourceFile(stem.with_suffix(".py"), ".".join(name[:-1])))
        files.append(_SourceFile(stem / "__init__.py", ".".join(name)))
    return [file for file in files if file.path.is_file()]
