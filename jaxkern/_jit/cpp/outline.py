"""The declarations at namespace scope in a file, and the names that each defines and uses."""

import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping, Sequence

from tree_sitter import Node

from jaxkern._jit.cpp import preprocessor, syntax
from jaxkern._jit.cpp.preprocessor import IDENTIFIER, Macro

_CLASSES = ("struct_specifier", "class_specifier", "union_specifier", "enum_specifier")
_FOR_DEVICE = re.compile(r"\b(__(device|global|constant|shared|managed)__|C10_(HOST_)?DEVICE)\b")
_MEMBER_OR_QUALIFIED = re.compile(r"(\.|->|::)?\s*\b([A-Za-z_]\w*)", re.ASCII)


@dataclasses.dataclass(frozen=True)
class Variable:
    """`offset` is that of its name."""

    name: str
    offset: int
    is_initialized: bool
    is_const: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Declaration:
    """
    Attributes:
      node: its syntax, or None if a macro makes it.
      head: what comes before its body, on one line.
      names: what it defines. One with an error in its head may define any word of that.
      scope: the namespaces around it, and any class that its name is qualified by.
      parameters: only a function has them.
    """

    tree: syntax.Tree
    node: Node | None
    start: int
    end: int
    head: str
    is_for_device: bool
    is_kernel: bool
    names: tuple[str, ...] = ()
    scope: tuple[str, ...] = ()
    is_template: bool = False
    parameters: tuple[str, ...] | None = None
    variables: tuple[Variable, ...] = ()
    methods: tuple["Declaration", ...] = ()

    @property
    def code(self) -> str:
        return self.tree.code[self.start : self.end]

    @property
    def body(self) -> Node | None:
        is_function = self.node and self.node.type == "function_definition"
        return self.node.child_by_field_name("body") if self.node and is_function else None

    @property
    def class_name(self) -> str | None:
        is_class = self.node and self.node.type in _CLASSES and self.names
        return self.names[0] if is_class else None

    def uses(self, without: Sequence["Declaration"] = ()) -> set[str]:
        """The names that it does not declare itself. That of a member starts with a dot."""
        return {
            name
            for name, offset in self._free_names
            if not any(method.start <= offset < method.end for method in without)
        }

    @functools.cached_property
    def _free_names(self) -> list[tuple[str, int]]:
        scopes: dict[str, list[range]] = {}
        for local, start, end in syntax.local_scopes(self.node) if self.node else ():
            scopes.setdefault(self.tree.text(local), []).append(range(start, end))
        found = []
        for match in _MEMBER_OR_QUALIFIED.finditer(self.tree.code, self.start, self.end):
            before, name, offset = match[1], match[2], match.start(2)
            if before == "." and self.tree.code[match.start() - 1] != ".":
                found.append((f".{name}", offset))
            elif before == "->":  # It may be a return type.
                found += [(f".{name}", offset), (name, offset)]
            elif before or not any(offset in scope for scope in scopes.get(name, ())):
                found.append((name, offset))
        return found

    def static_variables(self) -> Iterator[Variable]:
        """Those in its body."""
        for node in syntax.descendants(self.body) if self.body and "static" in self.code else ():
            text = self.tree.text(node) if node.type == "declaration" else ""
            if re.match(r"static\b", text) and "__shared__" not in text:
                for variable in _variables(self.tree, node):
                    yield dataclasses.replace(variable, is_initialized=True)


class Outline:
    def __init__(self, code: str, macros: Mapping[str, Macro], expands: bool = True) -> None:
        self.tree, self._macros, self._expands = syntax.Tree(code, macros), macros, expands
        self.namespaces: set[str] = set()
        self.declarations = list(self._in_scope(self.tree.root, ()))

    def _in_scope(self, parent: Node, scope: tuple[str, ...]) -> Iterator[Declaration]:
        code = self.tree.code
        done = parent.start_byte + (parent.type == "declaration_list") if parent.parent else 0
        children = parent.children[1:-1] if parent.type == "declaration_list" else parent.children
        for index, node in enumerate(children):
            if node.end_byte <= done:
                continue
            body = node.child_by_field_name("body")
            if body and body.type == "declaration_list":
                name = node.child_by_field_name("name")
                inner = IDENTIFIER.findall(self.tree.text(name)) if name else []
                self.namespaces.update(inner)
                yield from self._in_scope(body, (*scope, *inner))
                done = node.end_byte
                continue
            # It starts with whatever attributes were blanked before it.
            gap = preprocessor.without_directives(code[done : node.start_byte])
            start = node.start_byte - len(gap.lstrip())
            last = self._last_node(children, index)
            done = max(last.end_byte, self.tree.invocations.get(node.start_byte, 0))
            if node.start_byte in self.tree.invocations:
                yield from self._from_macro(start, done, scope)
            elif code[start:done].strip("; \t\n"):
                yield self._declaration(node, start, done, scope)

    def _last_node(self, siblings: Sequence[Node], first: int) -> Node:
        """Where a declaration ends. The parser splits some, as at an error or after a struct."""
        depth = 0
        for node, following in zip(siblings[first:], [*siblings[first + 1 :], None], strict=True):
            visible = (node.text or b"").rstrip()
            depth += visible.count(b"{") - visible.count(b"}")
            has_body = following is not None and following.type == "compound_statement"
            is_head = has_body and node.start_byte in self.tree.invocations
            if depth <= 0 and visible.endswith((b";", b"}")) and not is_head:
                return following if following and following.type == ";" else node
        return siblings[-1]

    def _from_macro(self, start: int, end: int, scope: tuple[str, ...]) -> Iterator[Declaration]:
        text = preprocessor.expand(self.tree.code[start:end], self._macros)
        is_whole = self._expands and preprocessor.is_balanced(text)
        made = Outline(text, self._macros, expands=False).declarations if is_whole else []
        place = {"tree": self.tree, "node": None, "start": start, "end": end}
        for declaration in made:
            own = (*scope, *declaration.scope)
            yield dataclasses.replace(declaration, **place, scope=own, methods=(), variables=())  # type: ignore[arg-type]
        if not made:  # It may open a namespace.
            yield Declaration(self.tree, None, start, end, "", True, False)

    def _declaration(self, node: Node, start: int, end: int, scope: tuple[str, ...]) -> Declaration:
        is_template = False
        while node.type in ("template_declaration", "linkage_specification"):
            is_template |= node.type == "template_declaration"
            node = node.named_children[-1]
        code = self.tree.code[start:end]
        body = node.child_by_field_name("body") if node.type == "function_definition" else None
        head = code[: body.start_byte - start] if body else re.split("[{;]", code)[0]
        head = " ".join(preprocessor.without_directives(head).split())
        expanded = preprocessor.expand(head, self._macros)
        declaration = functools.partial(
            Declaration,
            *(self.tree, node, start, end, head),
            is_for_device=bool(_FOR_DEVICE.search(expanded)),
            is_kernel="__global__" in expanded,
            is_template=is_template,
        )
        declarators = node.children_by_field_name("declarator")
        chains = [syntax.declarator_chain(declarator) for declarator in declarators]
        is_split = not re.fullmatch(r"[\s;]*", self.tree.code[node.end_byte : end])
        if node.type == "ERROR" or is_split or any(d.has_error and body for d in declarators):
            is_function = "(" in head and code.rstrip("; \n").endswith("}")
            names = re.findall(r"(\w+)\s*\(", head) if is_function else IDENTIFIER.findall(head)
            return declaration(names=tuple(names), scope=scope)
        if (
            chains
            and node.type != "type_definition"
            and (listed := syntax.parameter_list(chains[0]))
        ):
            return self._function(declaration, chains, listed, scope)
        specifier = node if node.type in _CLASSES else node.child_by_field_name("type")
        members = specifier and specifier.type in _CLASSES and specifier.child_by_field_name("body")
        name_nodes = [chain[-1] for chain in chains] + self._other_names(node, specifier)
        return declaration(
            names=tuple(self.tree.text(name) for name in name_nodes),
            scope=scope,
            variables=tuple(_variables(self.tree, node)) if node.type == "declaration" else (),
            methods=tuple(self._methods(members)) if members else (),
        )

    def _function(
        self,
        declaration: "functools.partial[Declaration]",
        chains: Sequence[list[Node]],
        listed: Node,
        scope: tuple[str, ...],
    ) -> Declaration:
        owners = (node.child_by_field_name("scope") for node in chains[0])
        qualifiers = [IDENTIFIER.findall(self.tree.text(node))[0] for node in owners if node]
        text = preprocessor.without_directives(self.tree.text(listed))[1:-1]
        bounds = [
            0,
            *(n.end_byte - listed.start_byte - 1 for n in listed.children if n.type == ","),
        ]
        texts = (
            text[a:b].strip(", \t\n") for a, b in zip(bounds, [*bounds[1:], None], strict=True)
        )
        return declaration(
            names=tuple(self.tree.text(chain[-1]).lstrip("~") for chain in chains),
            scope=(*scope, *qualifiers),
            parameters=tuple(" ".join(t.split()) for t in texts if t not in ("", "void")),
        )

    def _other_names(self, node: Node, specifier: Node | None) -> list[Node]:
        """Of a class, its enumerators, an alias, a concept or a using-declaration."""
        if node.type == "using_declaration":
            is_directive = any(child.type == "namespace" for child in node.children)
            return [] if is_directive else syntax.declarator_chain(node.named_children[-1])[-1:]
        named = [node]
        if specifier and specifier.type in _CLASSES and specifier.child_by_field_name("body"):
            named += [specifier]
            named += [n for n in syntax.descendants(specifier) if n.type == "enumerator"]
        chains = (syntax.declarator_chain(n.child_by_field_name("name")) for n in named)
        return [chain[-1] for chain in chains if chain]

    def _methods(self, members: Node) -> Iterator[Declaration]:
        if members.type == "field_declaration_list" and not members.has_error:
            done = members.start_byte + 1
            for node in members.children[1:-1]:
                gap = preprocessor.without_directives(self.tree.code[done : node.start_byte])
                start, done = node.start_byte - len(gap.lstrip()), node.end_byte
                may_be_one = node.type in ("function_definition", "template_declaration")
                if may_be_one and (method := self._declaration(node, start, done, ())).body:
                    yield method


def _variables(tree: syntax.Tree, node: Node) -> Iterator[Variable]:
    qualifiers = {tree.text(child) for child in node.children if child.type == "type_qualifier"}
    for declarator in node.children_by_field_name("declarator"):
        chain = syntax.declarator_chain(declarator)
        is_pointer = any(link.type == "pointer_declarator" for link in chain)
        is_const = "constexpr" in qualifiers or ("const" in qualifiers and not is_pointer)
        is_initialized = declarator.type == "init_declarator"
        yield Variable(tree.text(chain[-1]), chain[-1].start_byte, is_initialized, is_const)
