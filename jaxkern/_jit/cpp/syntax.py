"""Parses CUDA C++ with tree-sitter, once what would mislead its grammar has been blanked."""

import functools
import re
from collections.abc import Iterator, Mapping

import tree_sitter
import tree_sitter_cuda
from tree_sitter import Node

from jaxkern._jit.cpp import preprocessor
from jaxkern._jit.cpp.preprocessor import IDENTIFIER, Macro

_ATTRIBUTES_WITH_ARGUMENTS = (
    "__align__ __attribute__ __cluster_dims__ __declspec __launch_bounds__ __maxnreg__ _Pragma"
    " alignas C10_LAUNCH_BOUNDS_1 C10_LAUNCH_BOUNDS_2"
)
_ATTRIBUTES = (
    "__constant__ __device__ __forceinline__ __global__ __grid_constant__ __host__ __inline__"
    " __managed__ __noinline__ __restrict __restrict__ __shared__ C10_ALWAYS_INLINE C10_DEVICE"
    " C10_HOST_DEVICE"
)
_EMPTY_MACROS = {
    **{name: Macro(name, ("__VA_ARGS__",), "", 0) for name in _ATTRIBUTES_WITH_ARGUMENTS.split()},
    **{name: Macro(name, None, "", 0) for name in _ATTRIBUTES.split()},
}
_SPECIFIERS = re.compile(r'(\s|\b(inline|static|constexpr|extern)\b|""|\[\[\w*\]\])*')
_STATEMENT = re.compile(r"[;{}]|^\s*(for|while|if|template)\b")
_SCOPES = (
    "compound_statement for_statement for_range_loop if_statement while_statement"
    " function_definition lambda_expression field_declaration_list"
)


class Tree:
    """The syntax of `code`, which has no comments.

    Attributes:
      invocations: the start and end of each macro that stands for statements or declarations.
        The parser sees an empty statement there.
    """

    def __init__(self, code: str, macros: Mapping[str, Macro]) -> None:
        self.code = code
        self.invocations: dict[int, int] = {}
        visible = preprocessor.without_directives(code)
        visible = preprocessor.edited(
            visible, self._macro_edits(visible, _EMPTY_MACROS | {**macros})
        )
        self.root = tree_sitter.Parser(_language()).parse(visible.encode()).root_node

    def _macro_edits(
        self, code: str, macros: Mapping[str, Macro]
    ) -> Iterator[tuple[int, int, str]]:
        @functools.cache
        def expansion(name: str) -> str:
            return preprocessor.expand(macros[name].body, macros)

        done, previous = 0, ";"
        for name in IDENTIFIER.finditer(code):
            if name.start() < done or name[0] not in macros:
                continue
            if not (end := preprocessor.end_of_invocation(code, name, macros[name[0]])):
                continue
            start = name.start()
            previous = code[done:start].rstrip()[-1:] or previous
            blanks = preprocessor.blank(code[start:end])
            if _SPECIFIERS.fullmatch(expansion(name[0])):
                yield start, end, blanks
            elif previous in ";{}" and _STATEMENT.search(expansion(name[0])):
                self.invocations[start] = end
                previous = ";"
                yield start, end, ";" + blanks[1:]
            else:
                end, previous = name.end(), "_"
            done = end

    def text(self, node: Node) -> str:
        return self.code[node.start_byte : node.end_byte]


@functools.cache
def _language() -> tree_sitter.Language:
    return tree_sitter.Language(tree_sitter_cuda.language())


def descendants(node: Node) -> Iterator[Node]:
    pending = [node]
    while pending:
        yield (node := pending.pop())
        pending += reversed(node.named_children)


def declarator_chain(declarator: Node | None) -> list[Node]:
    """From a declarator such as `(*a)[3] = b` inwards to its name."""
    chain = []
    while declarator:
        chain.append(declarator)
        inner = declarator.child_by_field_name("declarator")
        if declarator.type in ("parenthesized_declarator", "reference_declarator"):
            inner = next(reversed(declarator.named_children), None)
        declarator = inner or declarator.child_by_field_name("name")
    return chain


def parameter_list(chain: list[Node]) -> Node | None:
    """If the declarator is of a function, and not of a pointer to one."""
    outer = [node for node in chain if node.type.endswith("_declarator")]
    is_function = outer and outer[-1].type in (
        "function_declarator",
        "abstract_function_declarator",
    )
    return outer[-1].child_by_field_name("parameters") if is_function else None


def local_scopes(function: Node) -> Iterator[tuple[Node, int, int]]:
    """The name of each parameter, local variable and field, with the offsets of its scope."""
    for node in descendants(function):
        is_parameter = node.type.endswith("parameter_declaration")
        if not is_parameter and node.type not in ("declaration", "field_declaration"):
            continue
        scope = node.parent
        while scope and scope.type not in _SCOPES.split():
            scope = scope.parent
        if node.has_error or not scope:
            continue
        # Inside a function, `float y(a * b);` only looks like a declaration of `b`.
        if is_parameter and scope.type not in ("function_definition", "lambda_expression"):
            continue
        for declarator in node.children_by_field_name("declarator"):
            chain = declarator_chain(declarator)
            if not parameter_list(chain):
                start = scope if node.type == "field_declaration" else chain[-1]
                yield chain[-1], start.start_byte, scope.end_byte
