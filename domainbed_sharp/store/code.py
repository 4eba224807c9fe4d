"""Fingerprints of Python code, one for each class, function and variable at the top level of a file.

They are taken from the syntax tree, so comments, docstrings and layout do not count.
"""

import ast
import warnings
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

from domainbed_sharp.store.fingerprints import digest

ON_IMPORT = "<on import>"  # stands for the name of the statements that define none
_NO_MEANING = ("ctx", "kind", "type_comment", "annotation", "returns")


class Part(NamedTuple):
    """The statements that define one name."""

    nodes: list[ast.AST]
    shape: object
    origins: list[tuple]  # what its names stand for, so that importing one from elsewhere is an edit

    def fingerprint(self, earlier: str | None = None) -> str:
        return digest([earlier, self.shape, self.origins])[:8]


class File(NamedTuple):
    tree: ast.Module
    imports: dict[str, tuple[str | None, str]]  # by the name that it binds, the module and the name in it
    parts: dict[str, Part]

    def fingerprint(self) -> str:
        return digest([_shape(self.tree)])[:8]


@lru_cache(maxsize=64)
def parsed(source: bytes, is_script: bool = False, ignored: tuple[str, ...] = ()) -> File:
    """The block under `__name__ == "__main__"` counts only in a script."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*invalid escape")  # which importing it reports
            tree = ast.parse(source)
    except (SyntaxError, ValueError):
        tree = ast.Module([], [])  # no run can import it either
    defining: dict[str, list[ast.stmt]] = defaultdict(list)
    imports: dict[str, tuple[str | None, str]] = {}
    parts = {}
    for statement in filter(_has_effect, tree.body):
        if isinstance(statement, (ast.Import, ast.ImportFrom)):
            module = getattr(statement, "module", None)
            imports |= {_bound(alias): (module, alias.name) for alias in statement.names}
        elif is_script or not _is_main_block(statement):
            for name in _defined(statement) - {*ignored}:
                defining[name].append(statement)
    for name, statements in defining.items():
        nodes = [node for statement in statements for node in ast.walk(statement)]
        used = sorted({node.id for node in nodes if isinstance(node, ast.Name)} & {*imports, *defining})
        parts[name] = Part(nodes, _shape(statements), [(each, imports.get(each)) for each in used])
    return File(tree, imports, parts)


def _bound(alias: ast.alias) -> str:
    return alias.asname or alias.name.split(".")[0]


def _has_effect(node: object) -> bool:
    return not (isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)))


def _is_main_block(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"


def _defined(statement: ast.AST) -> set[str]:
    match statement:
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
            return {name}
        case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)) | ast.AugAssign(ast.Name(name)):
            return {name}
        case ast.Import(names) | ast.ImportFrom(_, names):
            return set(map(_bound, names))
        case ast.Try(body, handlers):  # an optional import
            inner = filter(_has_effect, [*body, *(each for handler in handlers for each in handler.body)])
            return {name for each in inner for name in _defined(each)}
    return {ON_IMPORT}


def _shape(node: object) -> object:
    """This stands in for ast.dump, whose empty fields differ between versions of Python."""
    if isinstance(node, list):
        return [_shape(each) for each in node if _has_effect(each)]
    if not isinstance(node, ast.AST):
        return node
    fields = [(name, _shape(value)) for name, value in ast.iter_fields(node) if name not in _NO_MEANING]
    return type(node).__name__, [field for field in fields if field[1] is not None and field[1] != []]
