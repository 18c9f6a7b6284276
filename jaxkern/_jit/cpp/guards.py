"""Keeps the GPU compilers from optimisations that go wrong, by adding to a user's operators.

`a * b` becomes `a * Wrapping() * b`, and `a == b` becomes `a == Hidden() == b`. The operator is
only repeated, so the grouping stays as it was, in a macro too. include/jaxkern/guards.h says why.
"""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from tree_sitter import Node

from jaxkern._jit.cpp import preprocessor, syntax
from jaxkern._jit.cpp.outline import Outline
from jaxkern._jit.cpp.source import Edit, Source

PRODUCTS = ("*", "*=")
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
_ADDED = {
    "*": " jaxkern::guards::Wrapping() * ",
    "*=": " jaxkern::guards::Wrapping() = ",
    **{operator: f" jaxkern::guards::Hidden() {operator} " for operator in COMPARISONS},
}
# A product with one of these has no negative multiplier that is an int.
_HARMLESS_FACTOR = re.compile(r"[\d.][\w.']*|(threadIdx|blockIdx|blockDim|gridDim)\.\w|sizeof\b.*")


class Guard(NamedTuple):
    file: int
    edit: Edit


def find(source: Source, operators: Collection[str]) -> list[Guard]:
    """A guard for each use of these operators that needs one."""
    found = set()
    for file, outline in enumerate(source.outlines if operators else ()):
        for start, tree in _trees(outline):
            for node in syntax.descendants(tree.root):
                operator = node.child_by_field_name("operator")
                if operator and operator.type in operators and _needs_guard(tree, node):
                    end = start + operator.end_byte
                    found.add(Guard(file, (end, end, _ADDED[operator.type])))
    return sorted(found)


def accepted(guards: Sequence[Guard], compiles: Callable[[Sequence[Guard]], bool]) -> list[Guard]:
    """The guards that the compiler accepts, given that it rejects all of them together.

    It accepts every guard between two numbers. It may reject one where the parser mistook a
    declaration or a template for an operator, or where the operator is a class's own.
    """
    kept: list[Guard] = []

    def keep_part_of(rejected: Sequence[Guard]) -> None:
        middle = len(rejected) // 2
        for half in (rejected[:middle], rejected[middle:]) if middle else ():
            if compiles([*kept, *half]):
                kept.extend(half)
            else:
                keep_part_of(half)

    keep_part_of(guards)
    return kept


def _trees(outline: Outline) -> Iterator[tuple[int, syntax.Tree]]:
    """The file's syntax, and that of each part that its parser did not see, with their offsets."""
    code = outline.tree.code
    yield 0, outline.tree
    parts = [(macro.start, macro.body) for macro in preprocessor.macros_in(code)]
    spans = [*outline.tree.invocations.items(), *preprocessor.hidden_branches(code)]
    opening = "void f() {"
    for start, text in [*parts, *((start, code[start:end]) for start, end in spans)]:
        if re.search(r"[*=<>]", text):
            statement = f"{opening}{text.replace('##', '__')};}}"
            yield start - len(opening), syntax.Tree(statement, {})


def _needs_guard(tree: syntax.Tree, node: Node) -> bool:
    operands = [node.child_by_field_name(side) for side in ("left", "right")]
    if node.type not in ("binary_expression", "assignment_expression") or None in operands:
        return False
    if _is_declaration(node) or (node.parent and _is_declaration(node.parent)):
        return False
    is_product = tree.text(node.children[1]) in PRODUCTS
    return not any(
        _HARMLESS_FACTOR.fullmatch(tree.text(x)) if is_product else x.type == "null"
        for x in filter(None, operands)
    )


def _is_declaration(node: Node) -> bool:
    """The parser takes `tile<32> warp` for two comparisons."""
    left = node.child_by_field_name("left")
    operators = [x and x.child_by_field_name("operator") for x in (left, node)]
    return [x and x.type for x in operators] == ["<", ">"]
