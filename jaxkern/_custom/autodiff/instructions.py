"""Translates PTX instructions, one at a time, into statements."""

import contextlib
import itertools
import re
import struct
from collections.abc import Iterator, Mapping, Sequence

from jaxkern._custom import ptx
from jaxkern._custom.autodiff import arithmetic, ir
from jaxkern._custom.autodiff.builder import ADD, SUBTRACT, Builder, bits_of, opaque_terms
from jaxkern._custom.autodiff.control_flow import results_of
from jaxkern._custom.autodiff.ir import Access, Kind, NotDifferentiable, Term, Value
from jaxkern._custom.autodiff.objects import WINDOWS, MemoryObject
from jaxkern._custom.provenance import Provenance
from jaxkern._custom.ptx import Address, Instruction

Registers = dict[str, Value]

_INDICES = {"tid": "threadIdx", "ntid": "blockDim", "ctaid": "blockIdx", "nctaid": "gridDim"}
_SPECIAL_REGISTERS = {
    **{f"%{ours}.{axis}": f"{name}.{axis}" for ours, name in _INDICES.items() for axis in "xyz"},
    "%laneid": "lane()",
    "%warpid": "(thread() / 32)",
    "%lanemask_lt": "((1u << lane()) - 1)",
    "%lanemask_le": "((2u << lane()) - 1)",
    "%lanemask_eq": "(1u << lane())",
}
_IGNORED = ("prefetch", "prefetchu", "nanosleep", "membar", "fence", "pmevent", "brkpt")
_ATOMICS = ("add", "min", "max", "and", "or", "xor", "inc", "dec")
_VOTES = {"any": "__any_sync", "all": "__all_sync", "ballot": "__ballot_sync"}
_NAMES = {"atom.cas": "atomicCAS", "atom.exch": "atomicExch", "mma": "a tensor-core instruction"}
_NAMES |= dict.fromkeys(("wmma", "wgmma", "ldmatrix"), _NAMES["mma"])


class Translator:
    """`registers` holds the current value of each, and is replaced at each block."""

    def __init__(
        self, module: ptx.Module, objects: Mapping[str, MemoryObject], provenance: Provenance
    ) -> None:
        self.builder, self.registers = Builder(), Registers()
        self._module, self._objects, self._provenance = module, objects, provenance
        self._special = {name: Value(32, text=text) for name, text in _SPECIAL_REGISTERS.items()}
        # The entry's last parameter is its numbers.
        self._numbers = self._special[module.parameters[-1]] = Value(64, text="jaxkern_unusable")

    def bits_of(self, register: str) -> int:
        return self._module.bits_of(register) or 32

    def read(self, operand: ptx.Operand, type_name: str) -> Value:
        bits = bits_of(type_name)
        if isinstance(operand, Address):
            return self.read(operand.base, type_name)
        if isinstance(operand, tuple):
            return self.builder.pack(
                [self.read(str(x), f"u{bits // len(operand)}") for x in operand]
            )
        if operand.startswith("!"):
            return self.builder.negation(self.read(operand[1:], type_name))
        if value := self.registers.get(operand) or self._special.get(operand):
            return value
        if operand in self._objects:
            return ir.constant(bits, self._objects[operand].address)
        if (number := _number(operand, type_name)) is not None:
            return ir.constant(bits, number)
        if self._module.bits_of(operand):  # Nothing has assigned it, so any value will do.
            return ir.constant(bits, 0)
        return self.builder.add(Kind.UNKNOWN, [], bits=bits)  # Such as the clock.

    def translate(self, instruction: Instruction) -> None:
        builder, op = self.builder, instruction.op
        names = (
            name
            for key, name in _NAMES.items()
            if set(key.split(".")) <= {op, *instruction.modifiers}
        )
        builder.what = f"{next(names, 'the instruction')} ({instruction.opcode})"
        builder.location = instruction.location
        if op in _IGNORED:
            return
        predicate = self.read(instruction.guard, "pred") if instruction.guard else None
        with self._guarded(predicate):
            values = self._results(instruction)
            if values is None:
                values = self._unknown(instruction)
        for name, value in zip(results_of(instruction), values, strict=False):
            before = self.registers.get(name) if predicate else None
            self.registers[name] = (
                builder.select(predicate, value, before) if predicate and before else value
            )

    @contextlib.contextmanager
    def _guarded(self, condition: Value | None) -> Iterator[None]:
        outer = self.builder.guard
        self.builder.guard = self.builder.both(outer, condition) if condition else outer
        yield
        self.builder.guard = outer

    def _unknown(self, instruction: Instruction) -> list[Value]:
        builder, results = self.builder, results_of(instruction)
        if not results or instruction.op in ("call", "atom"):
            raise NotDifferentiable(f"at {builder.location}, {builder.what} is not understood")
        return [builder.add(Kind.UNKNOWN, [], bits=self.bits_of(x)) for x in results]

    def _results(self, instruction: Instruction) -> list[Value] | None:
        op, modifiers, operands = instruction.op, instruction.modifiers, instruction.operands
        own = (arithmetic.types_of(modifiers) or ["u32"])[-1]
        match op:
            case "ld" | "st" if "param" in modifiers:
                return self._parameter(instruction, own)
            case "ld" | "ldu":
                return self._load(instruction, own)
            case "st":
                return self._store(instruction, own)
            case "atom" | "red":
                return self._atomic(instruction, own)
            case "call":
                return self._call(operands)
            case "mov" if arithmetic.types_of(modifiers):
                value = self.read(operands[1], own)
                if not isinstance(operands[0], tuple):
                    return [value]
                bits = value.bits // len(operands[0])
                firsts = range(0, len(value.slots), bits // 16) if bits >= 16 else None
                return (
                    [self.builder.slot_of(value, first, bits) for first in firsts]
                    if firsts
                    else None
                )
            case "cvta":
                address, window = self.read(operands[1], own), WINDOWS.get(modifiers[-2])
                if not window:
                    return [address]
                template = SUBTRACT if "to" in modifiers else ADD
                return [self.builder.integer(template, [own] * 3, address, ir.constant(64, window))]
            case "bar" | "barrier" | "shfl" | "vote" | "match" | "redux" | "activemask":
                return self._collective(instruction, own)

        def read(position: int, type_name: str) -> Value:
            return self.read(operands[1 + position], type_name)

        if not operands or not isinstance(operands[0], str):
            return None
        result = arithmetic.translate(self.builder, op, modifiers, read, len(operands) - 1)
        if result and op == "cvt":
            return [self._extended(result, arithmetic.types_of(modifiers)[0], operands[0])]
        return [result] if result else None

    def _extended(self, x: Value, type_name: str, register: str) -> Value:
        """A load or a conversion fills a register that is wider than its type."""
        bits = self._module.bits_of(register) or x.bits
        is_integer = not arithmetic.is_float(type_name)
        return self.builder.resize(x, type_name, bits) if is_integer else x

    def _parameter(self, instruction: Instruction, own: str) -> list[Value] | None:
        """A call's parameters are kept as registers are."""
        first, second = instruction.operands
        if instruction.op == "st":
            return [self.read(second, own)]
        assert isinstance(second, Address)
        whole = self.read(second, own)
        if whole is not self._numbers:
            if second.base.startswith("%") and second.base not in self._objects:
                return None
            if isinstance(first, str) and not second.offset:
                return [whole]
            if second.base not in self._objects:
                return None
            whole = self.read(second, "u64")  # A pointer that is read in parts.
        values, bits = [], bits_of(own)
        for i, register in enumerate([first] if isinstance(first, str) else first):
            index, shift = divmod(8 * second.offset + i * bits, 64)
            if whole is self._numbers:
                part = Value(64, text=f"(number{index} >> {shift})" if shift else f"number{index}")
            else:
                part = self.builder.integer(f"{{0}} >> {shift}", ["u64"] * 2, whole)
            as_integer = f"u{bits}" if arithmetic.is_float(own) else own
            values.append(self.builder.resize(part, as_integer, self.bits_of(str(register))))
        return values

    def _call(self, operands: Sequence[ptx.Operand]) -> list[Value] | None:
        name = next(operand for operand in operands if isinstance(operand, str))
        if name in ("vprintf", "__assertfail"):
            return []  # The value's own launch prints and checks.
        known = re.fullmatch(r"jaxkern_(f32|f64)_(\w+)", name)
        if not known:
            self.builder.what = f"the call of {name}, which was not inlined,"
            return None
        self.builder.what = known[2]
        arguments = [self.read(x, known[1]) for x in operands[-1] if isinstance(x, str)]
        return [arithmetic.call(self.builder, known[2], known[1], *arguments)]

    def _accesses(
        self, instruction: Instruction, address: Address
    ) -> Iterator[tuple[MemoryObject, Value]]:
        """Each object that it may be in, and the address. Meanwhile the guard says that it is."""
        builder = self.builder
        space = next((word for word in instruction.modifiers if word in (*WINDOWS, "global")), None)
        found = {self._objects[name] for name in self._provenance.of(address)}
        targets = [
            x for x in found if not space or space == (x.space if x.is_on_chip else "global")
        ]
        targets.sort(key=lambda target: target.generic_address)
        if not targets:
            raise NotDifferentiable(
                f"at {builder.location}, a pointer is into no operand or variable"
            )
        if {"volatile", "acquire", "relaxed"} & set(
            instruction.modifiers
        ) and instruction.op == "ld":
            written = {self._objects[name] for name in self._provenance.written}
            if any(target in written and not target.is_on_chip for target in targets):
                raise NotDifferentiable(f"at {builder.location}, blocks wait for each other")
        base = self.read(address, "u64")
        place = (
            f"u32({{0}} + {address.offset})" if space in WINDOWS else f"{{0}} + {address.offset}"
        )
        starts = [x.address if space else x.generic_address for x in targets]
        for target, (start, end) in zip(
            targets, itertools.pairwise([0, *starts[1:], 2**62]), strict=True
        ):
            is_inside = f"{place} >= {start}ull && {place} < {end}ull"
            with self._guarded(
                builder.integer(is_inside, ["u64", "pred"], base) if targets[1:] else None
            ):
                yield target, base

    def _elements(self, instruction: Instruction, own: str) -> Iterator[tuple[str, Access, Value]]:
        """For each element of a vector in each object: its operand, its access and the address."""
        listed, address = instruction.operands[:2][:: 1 if instruction.op.startswith("ld") else -1]
        assert isinstance(address, Address)
        names = [listed] if isinstance(listed, str) else list(map(str, listed))
        width = 4 if own.endswith("x2") else int(own.lstrip("bsuf")) // 8
        alignment = width * len(names) * (len(names) > 1)
        for target, base in self._accesses(instruction, address):
            for i, name in enumerate(names):
                yield (
                    name,
                    Access(target, address.offset + i * width, width, address.offset, alignment),
                    base,
                )

    def _load(self, instruction: Instruction, own: str) -> list[Value] | None:
        builder, values = self.builder, Registers()
        if not arithmetic.types_of(instruction.modifiers):
            return None
        for name, access, base in self._elements(instruction, own):
            value = builder.add(Kind.LOAD, [base], access=access, bits=bits_of(own))
            values[name] = (
                builder.select(builder.guard, value, values[name])
                if name in values and name != "_"
                else value
            )
        return [
            self._extended(values[name], own, name)
            for name in ptx.names_in(instruction.operands[0])
        ]

    def _store(self, instruction: Instruction, own: str) -> list[Value] | None:
        if not arithmetic.types_of(instruction.modifiers):
            return None
        for name, access, base in self._elements(instruction, own):
            value = self.read(name, own)
            types = ["u64", own if arithmetic.is_float(own) else f"u{8 * access.width}", ""]
            self.builder.add(Kind.STORE, [base, value], "", types, access=access)
        return []

    def _atomic(self, instruction: Instruction, own: str) -> list[Value] | None:
        builder, has_result = self.builder, instruction.op == "atom"
        address, operand = instruction.operands[has_result], instruction.operands[-1]
        if not isinstance(address, Address) or not isinstance(operand, str):
            return None
        name = next((word for word in instruction.modifiers if word in _ATOMICS), "")
        kind = Kind.ATOMIC_ADD if name == "add" and arithmetic.is_float(own) else Kind.ATOMIC
        value, scalar = self.read(operand, own), own.removesuffix("x2")
        parts = [builder.slot_of(value, slot) for slot in range(2)] if scalar != own else [value]
        for target, base in self._accesses(instruction, address):
            for i, part in enumerate(parts):
                access = Access(target, address.offset + 2 * i, bits_of(scalar) // 8)
                function = name and f"atomic{name.title()}"
                builder.add(kind, [base, part], function, ["u64", scalar, ""], access=access)
        # The threads would come in another order than they did for the value.
        builder.what = f"the result of {builder.what}"
        return [builder.add(Kind.UNKNOWN, [], bits=bits_of(own))] if has_result else []

    def _collective(self, instruction: Instruction, own: str) -> list[Value] | None:
        builder, op, modifiers = self.builder, instruction.op, set(instruction.modifiers)
        operands = instruction.operands
        if op == "activemask":
            return [builder.add(Kind.WARP, [ir.constant(32, 0)], "__activemask()", bits=32)]
        if op in ("bar", "barrier") and "warp" not in modifiers:
            return self._barrier(modifiers, operands)
        mask = self.read(operands[-1], "u32")
        if "warp" in modifiers:
            builder.add(Kind.WARP, [mask], "__syncwarp({0})")
            return []
        if op == "shfl":
            (mode,) = modifiers & {"up", "down", "bfly", "idx"}
            value, b, c = (self.read(x, "u32") for x in operands[1:4])
            terms = [Term(slot, 0, slot) for slot in value.slots]
            result = builder.add(
                Kind.SHUFFLE, [value, b, c, mask], f"Shuffle::k{mode.title()}", terms=terms, bits=32
            )
            is_valid = f"source_lane<Shuffle::k{mode.title()}>(lane(), {{0}}, {{1}}) >= 0"
            return [result, builder.integer(is_valid, ["u32", "u32", "pred"], b, c)]
        name = next((word for word in instruction.modifiers if word != "sync"), "")
        function = (
            _VOTES.get(name) if op == "vote" else f"__{op.replace('redux', 'reduce')}_{name}_sync"
        )
        if not function or (op, name) == ("match", "all"):
            return None
        seen_as, result_type = ("pred", own) if op == "vote" else (own, "u32")
        value, bits = self.read(operands[1], seen_as), bits_of(result_type)
        types, terms = [seen_as, "u32", result_type], opaque_terms(bits, [value])
        return [
            builder.add(
                Kind.WARP, [value, mask], f"{function}({{1}}, {{0}})", types, terms, bits=bits
            )
        ]

    def _barrier(self, modifiers: set[str], operands: Sequence[ptx.Operand]) -> list[Value] | None:
        builder = self.builder
        if "sync" in modifiers and len(operands) == 1:
            builder.add(Kind.BARRIER, [])
            return []
        if "red" not in modifiers or len(operands) != 3:
            return None
        vote = self.read(operands[2], "pred")
        count = builder.add(
            Kind.BARRIER, [builder.negation(vote) if "and" in modifiers else vote], bits=32
        )
        if "popc" in modifiers:
            return [count]
        return [
            builder.integer("!{0}" if "and" in modifiers else "{0} > 0", ["u32", "pred"], count)
        ]


def _number(text: str, type_name: str) -> int | None:
    """The bits of a literal."""
    if literal := re.fullmatch(r"0([fd])([0-9A-F]{8,16})", text, re.IGNORECASE):
        return int(literal[2], 16)
    if type_name in ("f32", "f64") and re.fullmatch(r"-?\d+\.?\d*(e[-+]?\d+)?", text):
        return int.from_bytes(
            struct.pack("<f" if type_name == "f32" else "<d", float(text)), "little"
        )
    if re.fullmatch(r"-?(0x[0-9a-f]+|\d+)U?", text, re.IGNORECASE):
        return int(text.rstrip("uU"), 0)
    return 32 if text == "WARP_SZ" else None
