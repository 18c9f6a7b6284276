"""Points a source's `__constant__` and `__device__` variables at operands.

The variable is renamed. Each function that uses it opens with a reference of the old name, which
include/jaxkern/symbols.h binds to the item's own data. A use that this misses does not compile.
"""

import collections
from collections.abc import Iterator, Mapping

from jaxkern._jit.cpp import outline, preprocessor, syntax
from jaxkern._jit.cpp.preprocessor import IDENTIFIER
from jaxkern._jit.cpp.source import Edit, Source


def device_variables(source: Source) -> Iterator[tuple[outline.Declaration, outline.Variable]]:
    for declaration in source.declarations:
        if declaration.is_for_device and "__shared__" not in declaration.head:
            yield from ((declaration, variable) for variable in declaration.variables)


def declared_type(source: Source, name: str) -> str:
    """Of a variable that `redirected` has renamed."""
    found = (d for d, variable in device_variables(source) if variable.name == _renamed(name))
    return _type_in(next(found), name)


def redirected(caller: str, source: Source, is_operand: Mapping[str, bool]) -> Source:
    """`is_operand` says for each variable whether an operand fills it, or else a value."""
    edits = collections.defaultdict[int, list[Edit]](list)
    trees = [own.tree for own in source.outlines]
    bindings = {}
    for index, name in enumerate(is_operand):
        found = [(d, v) for d, v in device_variables(source) if v.name == name]
        if not found:
            listed = ", ".join(v.name for _, v in device_variables(source)) or "none"
            raise ValueError(
                f"{caller}: symbols has {name}, but the __constant__ and __device__ variables that "
                f"the kernel uses are: {listed}"
            )
        for declaration, variable in found:
            edit = variable.offset, variable.offset + len(name), _renamed(name)
            edits[trees.index(declaration.tree)].append(edit)
        template_arguments = (
            f"{index}, {_type_in(found[0][0], name)}, {str(is_operand[name]).lower()}"
        )
        bindings[name] = f"auto& {name} = jaxkern::symbol<{template_arguments}>();"

    macros = {macro.name: macro for macro in source.macros}
    for function in (f for d in source.declarations for f in (d, *d.methods)):
        names = function.uses()
        names |= set(
            IDENTIFIER.findall(preprocessor.expand(" ".join(names & macros.keys()), macros))
        )
        names |= {
            w for name in names & macros.keys() for w in IDENTIFIER.findall(macros[name].body)
        }
        if (body := function.body) and (used := [name for name in bindings if name in names]):
            own = edits[trees.index(function.tree)]
            opening = " ".join(bindings[name] for name in used)
            own.append((body.start_byte, body.start_byte, f"{{ {opening} "))
            own.append((body.end_byte, body.end_byte, " }"))
            for node in syntax.descendants(body):
                last = function.tree.text(syntax.declarator_chain(node)[-1])
                if node.type == "qualified_identifier" and last in used:
                    own.append((*node.byte_range, last))
    return source.edited(edits)


def _renamed(name: str) -> str:
    return f"jaxkern_symbol_{name}"


def _type_in(declaration: outline.Declaration, name: str) -> str:
    return f"decltype(::{'::'.join([*declaration.scope, _renamed(name)])})"
