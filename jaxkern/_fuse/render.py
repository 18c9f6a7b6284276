"""Writes the statements of the loop IR as CUDA C++."""

import collections
from collections.abc import Iterator, Mapping

from jaxkern._fuse import cpp, ir
from jaxkern._fuse.ir import Buffer, Space
from jaxkern._fuse.layout import WARP
from jaxkern._fuse.outlining import Function

_SHORT_BODY = 150  # Statements. Unrolling so few by four lets their loads overlap.
_STATEMENTS_PER_INDEX = 150  # For which an index stays in a register, if a kernel rederives them.
_FULL_MASK = "~0u"
_GLOBAL = (Space.INPUT, Space.OUTPUT, Space.SCRATCH)


class Renderer:
    """
    Args:
      names: of the buffers that are declared outside the statements. The others are declared
        where they are first needed, so that the compiler sees how short their lives are.
      strides: for the buffers in which consecutive elements are not adjacent.
      functions: the names of those that are called, and not inlined.
    """

    def __init__(
        self,
        kernel: ir.Kernel,
        names: Mapping[Buffer, str],
        strides: Mapping[Buffer, str],
        functions: Mapping[Function, str],
    ) -> None:
        self._kernel = kernel
        self._strides, self._functions = strides, functions
        self._names: dict[object, str] = dict(names.items())
        self._names.update((lane, "lane") for lane, _ in ir.terms_of(kernel.lane))
        self._declared_before = _declarations(kernel.body)
        self._rederives, self._age = kernel.spares_registers, 0

    def prologue(self) -> Iterator[str]:
        """A long kernel has hundreds of such indices, so it derives them again as it goes on."""
        if not self._rederives:
            yield from self.lines(self._kernel.prologue)
            return
        for index in self._kernel.prologue:
            assert isinstance(index, ir.Compute)
            self._names[index] = f"{cpp.scalar_type(index.dtype)}({self._expression(index, '')})"

    def lines(self, block: ir.Block, may_diverge: bool = False) -> Iterator[str]:
        """If the items of a warp `may_diverge` here, each synchronises only its own lanes."""
        mask = "own_lanes" if may_diverge and self._kernel.lanes < WARP else _FULL_MASK
        for statement in block:
            for buffer in self._declared_before.get(statement, ()):
                yield self._declaration(buffer)
            self._age += 1
            if isinstance(statement, ir.Barrier | ir.Loop) and self._age > _STATEMENTS_PER_INDEX:
                yield from self._forget_lane()
            match statement:
                case ir.Compute():
                    yield self._definition(statement, self._expression(statement, mask))
                case ir.Load():
                    yield self._definition(statement, self._loaded(statement))
                case ir.Store():
                    yield self._stored(statement)
                case ir.Prefetch():
                    guard, element = self._operand(statement.guard), self._element(statement)
                    yield f"if ({guard}) fuse::prefetch(&{element});"
                case ir.Barrier():
                    yield (
                        "__syncthreads();" if self._kernel.lanes > WARP else f"__syncwarp({mask});"
                    )
                case ir.Break():
                    yield f"if (!{self._operand(statement.unless)}) break;"
                case ir.If():
                    yield f"if ({self._operand(statement.condition)}) {{"
                    yield from (f"  {line}" for line in self.lines(statement.body, True))
                    yield "}"
                case ir.Loop():
                    yield from self._loop(statement, may_diverge)
                case _:
                    raise AssertionError(f"a pass should have removed {type(statement).__name__}")

    def _loop(self, loop: ir.Loop, may_diverge: bool) -> Iterator[str]:
        may_break = any(isinstance(statement, ir.Break) for statement in loop.body)
        if loop.count is None:
            yield "for (;;) {"
        else:
            inner = list(ir.walk(loop.body))
            is_short = len(inner) < _SHORT_BODY and not any(isinstance(s, ir.Loop) for s in inner)
            i = self._name(loop.counter, "i")
            yield f"#pragma unroll {loop.unroll or (4 if is_short and not may_break else 1)}"
            yield f"for (int {i} = 0; {i} < {loop.count}; ++{i}) {{"
        if any(isinstance(statement, ir.Barrier | ir.Loop) for statement in loop.body):
            yield from (f"  {line}" for line in self._forget_lane())
        yield from (f"  {line}" for line in self.lines(loop.body, may_diverge or may_break))
        yield "}"

    def _forget_lane(self) -> list[str]:
        self._age = 0
        return [f"lane = fuse::lane_anew<{self._kernel.lanes}>();"] * self._rederives

    def _name(self, thing: object, prefix: str) -> str:
        return self._names.setdefault(thing, f"{prefix}{len(self._names)}")

    def _declaration(self, buffer: Buffer) -> str:
        name = f"{cpp.stored_type(buffer.dtype)} {self._name(buffer, 'local')}"
        if not buffer.shape:
            return f"{name}{{}};"
        return f"{name}[{buffer.size}]{'{}' * (buffer.space == Space.REGISTERS)};"

    def _definition(self, scalar: ir.Compute | ir.Load, expression: str) -> str:
        return f"const {cpp.scalar_type(scalar.dtype)} {self._name(scalar, 'v')} = {expression};"

    def _operand(self, operand: ir.Operand) -> str:
        match operand:
            case ir.Constant():
                return cpp.literal(operand.value, operand.dtype)
            case ir.Affine():
                terms = [_multiple(self._names[x], n) for x, n in operand.terms]
                terms += [str(operand.offset)] * (operand.offset != 0)
                return f"({' + '.join(terms)})"
            case ir.Compute() | ir.Load():
                return self._names[operand]
        return str(operand)

    def _expression(self, compute: ir.Compute, mask: str) -> str:
        operands = list(map(self._operand, compute.operands))
        first = compute.operands[0]
        source = ir.INT if isinstance(first, ir.Index) else first.dtype
        if compute.op == "bitcast":
            return cpp.bitcast(operands[0], source, compute.dtype)
        if compute.op == "convert":
            text = cpp.convert(operands[0], source, compute.dtype)
        elif function := self._functions.get(Function.of(compute)):
            text = f"{function}({', '.join(operands)})"
        else:
            formula = cpp.formula(compute.op, source)
            assert formula, f"{compute.op} on {source}"
            text = formula.format(*operands, type=cpp.scalar_type(compute.dtype), mask=mask)
        is_rounded = cpp.is_half(compute.dtype) and compute.op != "select"
        return f"float({cpp.stored_type(compute.dtype)}({text}))" if is_rounded else text

    def _element(self, access: ir.Access) -> str:
        buffer, offset = access.buffer, self._operand(access.index)
        if buffer.space in (Space.REGISTERS, Space.LOCAL) and not buffer.shape:
            return self._names[buffer]
        if buffer.row_padding:
            length = buffer.shape[-1]
            row, column = ir.split(access.index, length)
            if ir.bounds_of(column)[1] < length:
                offset = self._operand(access.index + row * buffer.row_padding)
            else:
                offset = f"fuse::padded<{length}, {buffer.row_padding}>({offset})"
        name, index = self._names[buffer], access.index
        stride = f" * {self._strides[buffer]}" if buffer in self._strides else ""
        if buffer.space in _GLOBAL and isinstance(index, ir.Affine) and index.offset:
            # Apart from the constant, neighbouring accesses then share one 64-bit address.
            name = f"({name} + {self._operand(index - index.offset)}{stride})"
            offset = str(index.offset)
        return f"{name}[{offset}{stride}]"

    def _loaded(self, load: ir.Load) -> str:
        value = self._element(load)
        value = f"float({value})" if cpp.is_half(load.dtype) else value
        if load.guard == ir.TRUE:
            return value
        return f"{self._operand(load.guard)} ? {value} : {cpp.scalar_type(load.dtype)}(0)"

    def _stored(self, store: ir.Store) -> str:
        element, value = self._element(store), self._operand(store.value)
        if store.buffer.space == Space.SUM:
            return f"cohort.add({element}, {value});"
        if cpp.is_half(store.buffer.dtype):
            value = f"{cpp.stored_type(store.buffer.dtype)}({value})"
        return f"{element} = {value};"


def _multiple(name: str, factor: int) -> str:
    if factor < 0:  # jaxkern/guards.h says how the compiler goes wrong with a signed product.
        return f"jaxkern::guards::product({name}, {factor})"
    return name if factor == 1 else f"{name} * {factor}"


def _declarations(body: ir.Block) -> dict[ir.Statement, list[Buffer]]:
    """For each of a lane's own buffers, the innermost statement before which it can be declared."""
    paths: dict[Buffer, list[ir.Statement]] = {}  # From the top to its first access.
    depths: dict[Buffer, int] = {}  # How much of that path all of its accesses share.

    def visit(block: ir.Block, path: list[ir.Statement]) -> None:
        for statement in block:
            if isinstance(statement, ir.Nested):
                visit(statement.body, [*path, statement])
            elif isinstance(statement, ir.Access):
                buffer = statement.buffer
                if buffer.space in (Space.REGISTERS, Space.LOCAL):
                    first = paths.setdefault(buffer, [*path, statement])
                    shared = sum(a is b for a, b in zip(first, path, strict=False))
                    depths[buffer] = min(depths.get(buffer, shared), shared)

    visit(body, [])
    declarations = collections.defaultdict(list)
    for buffer, path in paths.items():
        declarations[path[depths[buffer]]].append(buffer)
    return declarations
