"""What a kernel may write besides its outputs, and which variables nothing has set.

The kernel's PTX tells. Without NVRTC there is only the source to go by.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Iterator

from jaxkern._custom import ptx, symbols
from jaxkern._custom.arguments import Arguments, element_type
from jaxkern._custom.declaration import Declaration
from jaxkern._custom.instance import Instance
from jaxkern._custom.provenance import Provenance
from jaxkern._jit import nvrtc
from jaxkern._jit.compiler import CompileError, Program, Unsupported
from jaxkern._jit.cpp import outline
from jaxkern._jit.cpp.source import Source

_MAY_BE_CONST = re.compile(
    r"\b(?:const\b[\w\s:<>]*[*&]|auto\b[\s*&]*)[\s*]*(?:const\s+|__restrict\w*\s+)*(\w+)"
)
_ADDRESS_CAST = re.compile(
    r"(?:reinterpret_cast\s*<(?P<named>[^;(]*)>"
    r"|\((?P<plain>[\w\s:<>,]*(?:[*&]\s*|intptr_t|int64_t|size_t|long))\))[\s(&*]*(?P<operand>\w+)"
)


@dataclasses.dataclass(frozen=True)
class Effects:
    """
    Attributes:
      written_inputs: each item needs its own copy of these.
      unset: variables that are read, and that nothing gives a value.
      stateful: variables that are read and written.
    """

    written_inputs: frozenset[str]
    unset: tuple[str, ...] = ()
    stateful: tuple[str, ...] = ()

    def check(self, function: str, items: int) -> None:
        if self.unset:
            raise ValueError(
                f"{function} reads {self.unset[0]}, which nothing sets. Fill it from an operand, "
                f'as in symbols={{"{self.unset[0]}": "w"}}, or set it in a host function'
            )
        if self.stateful and items > 1:
            name = self.stateful[0]
            raise ValueError(
                f"{function} writes {name}, which all items of a batch would share. Give each its "
                f'own, as in scratch="s():int32", zeroed=["s"], symbols={{"{name}": "s"}}, with '
                "the variable outside any function"
            )


def has_state(source: Source) -> bool:
    """Whether calls of a host function could disturb each other."""
    statics = (v for d in source.declarations for v in (*d.variables, *d.static_variables()))
    return any(not variable.is_const for variable in statics)


def effects_of(
    declaration: Declaration, unbatched: Callable[[], tuple[Program, list[str]]]
) -> Effects:
    """`unbatched` gives the kernel's program for a GPU, and the name of each of its arrays."""
    inputs, variables = _writable_inputs(declaration), _mutable_variables(declaration.source)
    if declaration.is_host_function:
        host = {
            name
            for d in declaration.source.declarations
            if not d.is_for_device
            for name in d.uses()
        }
        host |= set(re.findall(r"Symbol\w*\s*\(\s*([\w:]+)", declaration.code))
        constant = {
            v.name
            for d, v in symbols.device_variables(declaration.source)
            if "__constant__" in d.head
        }
        unset = [v.name for v in variables if not v.is_initialized and v.name in constant - host]
        return Effects(inputs, tuple(unset))
    if not inputs and not variables:
        return Effects(inputs)
    try:
        program, arrays = unbatched()
        module = ptx.parse(nvrtc.local_compiler().compile(program).ptx, program.symbol)
    except (CompileError, Unsupported):
        read = {v.name for v in variables if _is_used(v.name, declaration.code)}
        written = {name for name in read if _is_assigned(name, declaration.code)}
    else:
        provenance = Provenance(module, len(arrays))
        by_parameter = dict(zip(module.parameters, arrays, strict=False))
        inputs &= {by_parameter.get(name) for name in provenance.written}
        read, written = (
            {v.name for v in variables if any(_is_symbol_of(v.name, name) for name in found)}
            for found in (provenance.read, provenance.written)
        )
    unset = [v.name for v in variables if not v.is_initialized and v.name in read - written]
    return Effects(inputs, tuple(unset), tuple(sorted(read & written)))


def fills(instance: Instance, arguments: Arguments) -> Iterator[str]:
    """The statements by which one thread sets a block's symbols."""
    declaration = instance.declaration
    for index, (name, argument) in enumerate(declaration.symbols.items()):
        variable = symbols.declared_type(declaration.source, name)
        if arguments.is_operand(argument):
            pointer, slot = arguments.pointer_to(argument.name or "")
            element, count = (
                element_type(instance, slot),
                math.prod(slot.core_shape(dict(instance.sizes))),
            )
            arguments.require(
                f"jaxkern::IsFilledBy<{variable}, {element}, {count}>",
                f"{name} gets {argument}, so it must hold exactly {count} of {element}; pad or "
                "convert the operand",
            )
            yield f"    jaxkern::point_symbol<{index}, {variable}>({pointer});"
        else:
            text, condition, requirement = arguments.convert(
                argument, f"jaxkern::Value<{variable}>"
            )
            arguments.require(condition, f"{name} gets {argument}, so it must be {requirement}")
            yield f"    jaxkern::set_symbol<{index}, {variable}>({text});"


def _writable_inputs(declaration: Declaration) -> frozenset[str]:
    """The inputs that reach the function other than by value or by a pointer that stays const."""
    trusts_const = not _may_cast_away_const(declaration.source)
    slots = {s.name: s for s in declaration.inputs if s.name not in declaration.in_place.values()}
    names = [field.name for argument in declaration.symbols.values() for field in argument.fields()]
    for position, argument in enumerate(declaration.arguments):
        before, star, _ = (declaration.parameter(position) or "*").replace("[", "*").partition("*")
        is_value = not star and argument.name in slots and not slots[argument.name or ""].core
        is_const = trusts_const and star and re.search(r"\bconst\b", before)
        if argument.is_struct or not (is_value or is_const):
            names += argument.names()
    return frozenset(slots.keys() & set(names))


def _may_cast_away_const(source: Source) -> bool:
    """Whether a pointer that may be const is cast to a type that is not, or goes to inline PTX."""
    code = source.code
    if re.search(r"\b(const_cast|asm|__asm__|union|bit_cast)\b", code):
        return True
    pointers = {
        *_MAY_BE_CONST.findall(code),
        *(p for m in source.macros for p in m.parameters or ()),
    }
    return any(
        "const" not in (cast["named"] or cast["plain"]) and cast["operand"] in pointers
        for cast in _ADDRESS_CAST.finditer(code)
    )


def _mutable_variables(source: Source) -> list[outline.Variable]:
    found = [variable for _, variable in symbols.device_variables(source)]
    found += [variable for d in source.declarations for variable in d.static_variables()]
    return [v for v in found if not v.is_const and not v.name.startswith("jaxkern_")]


def _is_symbol_of(name: str, symbol: str) -> bool:
    return symbol == name or (symbol.startswith("_Z") and f"{len(name)}{name}" in symbol)


def _is_used(name: str, code: str) -> bool:
    """Whether it appears outside its declaration. Pruning keeps all of `int a, b;` for `a`."""
    return len(re.findall(rf"\b{name}\b", code)) > 1


def _is_assigned(name: str, code: str) -> bool:
    element = rf"\b{name}\b(\s*\[[^;]*?\]|\.\w+)*\s*"
    statement = rf"[;{{}})]\s*{element}=(?!=)|{element}([-+*/|&^]=|\+\+|--)"
    # An array whose name stands alone has become a pointer, through which anything may write.
    if re.search(rf"\b{name}\s*\[", code) and re.search(rf"\b{name}\b(?!\s*\[)", code):
        return True
    return bool(re.search(rf"{statement}|(\+\+|--|[(,=]\s*&|atomic\w+\s*\()\s*{name}\b", code))
