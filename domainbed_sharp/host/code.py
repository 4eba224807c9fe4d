"""Which parts of the user's code a run depends on.

A part uses every part whose name it mentions, which may be more than it runs. A module that is imported at run time,
by a name in a string, counts whole.
"""

import ast
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from pathlib import Path

from domainbed_sharp.store.code import ON_IMPORT, File, parsed
from domainbed_sharp.store.fingerprints import Fingerprints

_IMPORTERS = ("import_module", "__import__")


class Code:
    """`files`, and those under `root` that they import. A part that is `movable` is labelled without its file."""

    def __init__(
        self, root: Path, files: Iterable[Path], movable: Collection[str] = (), ignored: tuple[str, ...] = ()
    ) -> None:
        self._root, self._movable = root, movable
        self._fingerprints: dict[str, dict[str, str]] = defaultdict(dict)  # by name and label
        self._uses: dict[str, set[str]] = defaultdict(set)
        self._texts: dict[str, set[str]] = defaultdict(set)
        self._keys: dict[str, set[str]] = defaultdict(set)
        waiting, seen, late = sorted(files), dict[Path, File](), list[tuple[str, Path]]()
        while waiting:
            if (path := waiting.pop()) not in seen and path.name not in ignored:
                seen[path] = file = parsed(path.read_bytes(), path.stem == "train", ignored)
                self._add(path, file)
                own = [(name, each) for name, part in file.parts.items() for each in self._named(path, part.nodes)]
                late += own
                waiting += [*sorted(each for _, each in own), *self._imported(path, file.tree)]
        for name, path in late:
            self._uses[name].update(seen[path].parts if path in seen else ())

    @property
    def names(self) -> set[str]:
        return set(self._fingerprints)

    def reached(self, names: Iterable[str], avoiding: Collection[str] = ()) -> set[str]:
        found, waiting = set(), list(names)
        while waiting:
            if (name := waiting.pop()) not in found and name not in avoiding:
                found.add(name)
                waiting += self._uses.get(name, ())
        return found

    def mentions(self, names: Iterable[str], key: str) -> bool:
        """Whether one of these parts has the key as text, or as the name of an attribute or an argument."""
        return any(key in self._texts.get(name, ()) or key in self._uses.get(name, ()) for name in names)

    def keys(self, names: Iterable[str]) -> set[str]:
        """The keys that these parts look up in their hyper-parameters."""
        return {key for name in names for key in self._keys.get(name, ())}

    def fingerprints(self, names: Collection[str]) -> Fingerprints:
        found = {label: value for name in names for label, value in self._fingerprints.get(name, {}).items()}
        return dict(sorted(found.items()))

    def _add(self, path: Path, file: File) -> None:
        where = path.relative_to(self._root).as_posix().removeprefix("domainbed/")
        for name, (_, original) in file.imports.items():
            self._uses[name].add(original.rpartition(".")[2])
        for name, part in file.parts.items():
            nodes = part.nodes
            self._uses[name] |= {node.id for node in nodes if isinstance(node, ast.Name)}
            self._uses[name] |= {node.attr for node in nodes if isinstance(node, ast.Attribute)}
            self._uses[name] |= {node.name.rpartition(".")[2] for node in nodes if isinstance(node, ast.alias)}
            self._texts[name] |= {n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)}
            self._keys[name] |= {key for node in nodes if (key := _key_read(node))}
            label = (
                where if name == ON_IMPORT else f"the class {name}" if name in self._movable else f"{name} in {where}"
            )
            self._fingerprints[name][label] = part.fingerprint(self._fingerprints[name].get(label))

    def _imported(self, path: Path, tree: ast.Module) -> Iterator[Path]:
        for node in (node for node in ast.walk(tree) if isinstance(node, (ast.Import, ast.ImportFrom))):
            module = getattr(node, "module", None)
            package = "." * getattr(node, "level", 0) + (f"{module}." if module else "")
            for alias in node.names:
                yield from self._files(path, package + alias.name.removesuffix("*"))

    def _named(self, path: Path, nodes: list[ast.AST]) -> Iterator[Path]:
        """What they import by a string. Where that is put together at run time, every module that begins as it does."""
        for node in nodes:
            if isinstance(node, ast.Call) and node.args and _last_name(node.func) in _IMPORTERS:
                known, whole = _leading_text(node.args[0])
                yield from self._files(path, re.split(r"[^\w.]", known)[0] + ("" if whole else "*"))
                if not known:
                    yield from self._files(path, ".*")

    def _files(self, importer: Path, module: str) -> Iterator[Path]:
        """The files of the module and of the packages above it. The last part of its name may be a pattern."""
        level, own = len(module) - len(module.lstrip(".")), importer.relative_to(self._root).parts[0]
        place = importer.parents[level - 1] if 0 < level <= len(importer.parents) else self._root
        for part in filter(None, module.split(".")):
            found = [*place.glob(f"{part}/__init__.py"), *place.glob(f"{part}.py")]
            yield from (file for file in found if file.is_file() and self._is_ours(file, own))
            place = place / part

    def _is_ours(self, file: Path, own_package: str) -> bool:
        """Whether a file is the user's own.

        Libraries lie beside an installed package, and the user's modules beside a checkout.
        """
        package = file.relative_to(self._root).parts[0] if file.is_relative_to(self._root) else __package__
        installed = self._root.name in ("site-packages", "dist-packages")
        return package == own_package or not (installed or str(package).startswith("domainbed_sharp"))


def _last_name(node: ast.AST) -> str | None:
    return getattr(node, "attr", getattr(node, "id", None))


def _leading_text(node: ast.AST) -> tuple[str, bool]:
    """The text that the expression begins with, and whether that is all of it."""
    match node:
        case ast.Constant(str(text)):
            return text, True
        case ast.JoinedStr([first, *_]) | ast.BinOp(first) | ast.Call(ast.Attribute(first, "format")):
            return _leading_text(first)[0], False
    return "", False


def _key_read(node: ast.AST) -> str | None:
    match node:
        case ast.Subscript(table, ast.Constant(str(key))) | ast.Call(
            ast.Attribute(table, "get"), [ast.Constant(str(key)), *_]
        ):
            return key if _last_name(table) == "hparams" else None
    return None


def defines(label: str, cls: type) -> bool:
    """Whether a fingerprint's label is that of this class."""
    return label == f"the class {cls.__name__}" or label.startswith(f"{cls.__name__} in ")


@cache
def plugin_fingerprints(cls: type) -> Fingerprints:
    """The fingerprints of a step rule or an averager that another package has registered."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    if not file:
        return {}
    path = Path(file)
    return function_fingerprints(
        path.parents[cls.__module__.count(".") + (path.stem == "__init__")], path, cls.__name__
    )


def function_fingerprints(root: Path, file: Path, name: str) -> Fingerprints:
    if file.is_relative_to(Path(__file__).parents[1]):  # changes to our own code are corrections
        return {}
    code = Code(root, [file])
    return code.fingerprints(code.reached([name, ON_IMPORT]))
