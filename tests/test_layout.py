"""The rules of docs/architecture.md and docs/adding-an-op.md hold for all of the source."""

import ast
import re
from pathlib import Path

import pytest
from support.helpers import ROOT

import jaxkern

PACKAGE = Path(jaxkern.__file__).parent
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in PACKAGE.rglob("*.py")}
FAMILIES = sorted(path.parent.name for path in PACKAGE.glob("_ops/*/__init__.py"))


def files_with(pattern, under=""):
    return {
        name
        for name, text in SOURCES.items()
        if name.startswith(under) and re.search(pattern, text, re.M)
    }


@pytest.mark.parametrize(
    ("package", "allowed"),
    [
        ("_jaxpr", {"_jaxpr"}),
        ("_jit", {"_jit"}),
        ("_primitive", {"_primitive", "_jaxpr"}),
        ("_custom", {"_custom", "_jaxpr", "_jit", "_primitive", "_measure"}),
        ("_fuse", {"_fuse", "_jaxpr", "_jit", "_primitive", "_measure"}),
        ("_accelerate", {"_accelerate", "_ops", "_jaxpr", "_primitive"}),
        ("_ops", {"_ops", "_fuse", "_jaxpr", "_jit", "_primitive"}),
    ],
)
def test_imports_point_one_way(package, allowed):
    text = "".join(text for name, text in SOURCES.items() if name.startswith(f"{package}/"))
    imported = set(re.findall(r"^ *(?:from|import) jaxkern(?:\.| import )(\w+)", text, re.M))
    assert package in imported and imported <= allowed | {"_native", "_gpu"}


def test_unstable_parts_of_jax_are_used_in_few_places():
    users = files_with(r"\bjax\.(core|extend|interpreters|experimental|_src)\b")
    others = {name for name in users if not name.startswith(("_fuse/", "_jaxpr/"))}
    assert others == {"_primitive/compat.py"}
    assert not files_with(r"\bjax\._src\b")


def test_ops_are_declared_and_not_subclassed():
    bases = {
        ast.unparse(base)
        for name, text in SOURCES.items()
        if name.startswith(("_ops/", "_custom/", "_fuse/"))
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.ClassDef)
        for base in node.bases
    }
    assert bases and bases <= {"NamedTuple", "Exception", "TypeError", "ValueError", "enum.Enum"}


def test_only_the_factory_calls_collectives():
    collectives = r"lax\.(psum|pmax|pmin|ppermute|all_gather|all_to_all|axis_index)"
    assert files_with(collectives) == {"_primitive/sharded_axis.py"}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_has_one_name_everywhere(family):
    assert all(
        (PACKAGE / folder / f"{family}.py").is_file() for folder in ("_bench", "_bench/sweep")
    )
    has_handlers = bool(files_with(r"\b(handler|call_target|call_templates)\b", f"_ops/{family}/"))
    assert (ROOT / "ffi/ops" / family).is_dir() == has_handlers
    assert (ROOT / "tests/ops" / family).is_dir()
    assert (ROOT / f"docs/api/{family}.md").is_file()
