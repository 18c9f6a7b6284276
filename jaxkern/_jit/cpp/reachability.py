"""Finds what a function needs of its source, so that nothing else has to compile.

It goes by names, and errs towards "needed". The compiler has the last word on the code.
"""

import collections
import re
from collections.abc import Collection, Iterable, Sequence

from jaxkern._jit.cpp.outline import Declaration
from jaxkern._jit.cpp.preprocessor import IDENTIFIER, Macro

_HOST_ONLY = re.compile(
    r"<<<|\bthrow\b|\bTensor\b|\bcuda(Malloc|Free|Mem|Get|Device|Stream|Event|Error|Set)\w*"
    r"|\b(cublas|cudnn|cufft)[A-Z]\w*|\b(FILE|fprintf|TORCH_CHECK|cout|cerr|\w+_vector)\b"
    r"|\bstd::(vector|string|map|unordered_map|function|\w+_ptr|\w*stream|chrono)\b"
)
_LIBRARY_NAMESPACES = "std cuda cub thrust nvcuda wmma cooperative_groups at c10 torch glm"
_CALLED_IMPLICITLY = ("begin", "end", "get")


def is_host_only(declaration: Declaration) -> bool:
    """A function with no `__device__` may still be called from a kernel, unless this holds."""
    if declaration.is_for_device or declaration.methods:
        return False
    return bool(_HOST_ONLY.search(declaration.code if declaration.node else declaration.head))


class Reach:
    """What `roots` need. Host code counts only if `includes_host`.

    Attributes:
      declarations: those that are needed, in the order in which they were found.
      macros: likewise.
    """

    def __init__(
        self,
        roots: Iterable[str],
        declarations: Sequence[Declaration],
        macros: Sequence[Macro],
        namespaces: Collection[str],
        includes_host: bool,
    ) -> None:
        self.declarations: dict[Declaration, None] = {}
        self.macros: list[Macro] = []
        self._includes_host = includes_host
        self._names, self._pending = set[str](), list(roots)
        kernels = {name for d in declarations if d.is_kernel for name in d.names}

        def is_a_launcher(d: Declaration) -> bool:
            return not d.is_for_device and d.parameters is not None and d.names[0] in kernels

        candidates = [
            d for d in declarations if includes_host or not (is_host_only(d) or is_a_launcher(d))
        ]
        self._classes = {d.class_name for d in declarations if d.class_name}
        aliases = (d.names[0] for d in declarations if d.head.startswith("namespace ") and d.names)
        self._namespaces = {*namespaces, *_LIBRARY_NAMESPACES.split(), *aliases}
        self._macros = collections.defaultdict(list)
        for macro in macros:
            self._macros[macro.name].append(macro)

        while self._pending:
            self._follow_macros()
            for declaration in candidates:
                if declaration not in self.declarations and self._is_needed(declaration):
                    self.declarations[declaration] = None
            for declaration in self.declarations:
                self._pending += declaration.uses(self.unused_methods(declaration)) - self._names
            self._pending += self._pasted(candidates) - self._names

    def unused_methods(self, declaration: Declaration) -> list[Declaration]:
        def is_used(method: Declaration) -> bool:
            if method.is_for_device:
                return True
            if is_host_only(method) and not self._includes_host:
                return False
            is_special = re.search(r"\b(virtual|override|operator|friend)\b", method.head)
            name = method.names[0] if method.names else ""
            is_implicit = not name or name in (*declaration.names, *_CALLED_IMPLICITLY)
            return bool(is_special) or is_implicit or self._is_named(name, as_member=True)

        return [method for method in declaration.methods if not is_used(method)]

    def _follow_macros(self) -> None:
        while self._pending:
            if (name := self._pending.pop()) not in self._names:
                self._names.add(name)
                for macro in self._macros.get(name, ()):
                    self.macros.append(macro)
                    words = set(IDENTIFIER.findall(macro.body)) - set(macro.parameters or ())
                    self._pending += words

    def _is_named(self, name: str, as_member: bool) -> bool:
        return name in self._names or (as_member and f".{name}" in self._names)

    def _is_needed(self, declaration: Declaration) -> bool:
        node, head = declaration.node, declaration.head
        if node and node.type in ("template_instantiation", "expression_statement"):
            return False
        if head.startswith("using namespace "):
            return IDENTIFIER.findall(head)[2] in self._namespaces
        if re.match(r"template (?!<)|extern template", head):
            return False
        if not declaration.names:
            return True
        owners = self._classes.intersection(declaration.scope)
        if re.search(r"\boperator\b", head):  # Nothing names it, so its operands' classes decide.
            return owners | self._classes.intersection(IDENTIFIER.findall(head)) <= self._names
        return owners <= self._names and any(
            self._is_named(name, as_member=bool(owners)) for name in declaration.names
        )

    def _pasted(self, candidates: Sequence[Declaration]) -> set[str]:
        """The names that `##` could make."""
        if not any("##" in macro.body for macro in self.macros):
            return set()
        code = " ".join([*(d.code for d in self.declarations), *(m.body for m in self.macros)])
        pieces = set(re.findall(r"\w+", code))

        def is_joined(name: str) -> bool:
            ends = [0]
            for end in range(1, len(name) + 1):
                ends += [end] * any(name[start:end] in pieces for start in ends)
            return ends[-1] == len(name) and name not in pieces

        names = {name for d in candidates for name in d.names} | self._macros.keys()
        return set(filter(is_joined, names))
