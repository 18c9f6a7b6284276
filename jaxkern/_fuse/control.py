"""Rules for loops, branches and calls."""

from collections.abc import Sequence
from typing import Any

from jaxkern._fuse.code import SMALL, Array, Code, Storage, Unfit, clip
from jaxkern._fuse.translate import inline, limited_to, rule

_AHEAD = 16  # Steps between asking for a stored element and using it.


@rule(
    "jit",
    "pjit",
    "closed_call",
    "core_call",
    "eval_jaxpr",
    "remat2",
    "checkpoint",
    "custom_jvp_call",
    "custom_vjp_call",
)
def _call(code: Code, eqn: Any, *operands: Array) -> list[Array]:
    return inline(code, eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], operands)


class _Carry:
    def __init__(self, code: Code, initial: Sequence[Array]) -> None:
        if (size := sum(x.size for x in initial)) > SMALL:
            shapes = ", ".join(str(x.shape) for x in initial)
            raise Unfit(
                f"its state of {size} numbers is too large for a thread, which holds {SMALL}. "
                f"The shapes are {shapes}; a gradient adds those of what the loop reads"
            )
        self._storages = [Storage.new(code, x) for x in initial]
        self.write(initial)

    def read(self) -> list[Array]:
        return [storage.read().settled() for storage in self._storages]

    def write(self, values: Sequence[Array]) -> None:
        for storage, x in zip(self._storages, [x.settled() for x in values], strict=True):
            storage.write(x)


@rule("scan")
def _scan(code: Code, eqn: Any, *operands: Array) -> list[Array]:
    step, length = eqn.params["jaxpr"], eqn.params["length"]
    # What is scanned has one more axis outside than inside. Where JAX counts them varies.
    fixed = sum(
        a.aval.ndim == b.aval.ndim for a, b in zip(eqn.invars, step.jaxpr.invars, strict=True)
    )
    carried = sum(
        a.aval.ndim == b.aval.ndim for a, b in zip(eqn.outvars, step.jaxpr.outvars, strict=True)
    )
    carry = _Carry(code, operands[fixed - carried : fixed])
    series = [Storage.new(code, var.aval) for var in eqn.outvars[carried:]]

    def in_order(i: Any) -> Any:
        return length - 1 - i if eqn.params["reverse"] else i

    def row(x: Array, t: Any) -> Array:
        return Array(code, x.shape[1:], x.dtype, lambda index: x[t, *index]).settled()

    if length:
        with code.loop(length) as i, limited_to(code, step):
            for x in operands[fixed:]:
                if x.storage and x.storage.stride and x.size <= length * SMALL:
                    later = in_order(clip(i + _AHEAD, length - 1))
                    for index in code.each(x.shape[1:]):
                        code.emit(f"lax::prefetch(&{x.storage.place((later, *index))});")
            t = in_order(i)
            rows = [row(x, t) for x in operands[fixed:]]
            found = inline(code, step, [*operands[: fixed - carried], *carry.read(), *rows])
            for storage, y in zip(series, found[carried:], strict=True):
                storage.write(y, (t,))
            carry.write(found[:carried])
    return carry.read() + [storage.read() for storage in series]


@rule("while")
def _while(code: Code, eqn: Any, *operands: Array) -> list[Array]:
    first, second = (
        eqn.params["cond_nconsts"],
        eqn.params["cond_nconsts"] + eqn.params["body_nconsts"],
    )
    carry = _Carry(code, operands[second:])
    with code.block("for (;;)"), limited_to(code, eqn.params["body_jaxpr"]):
        state = carry.read()
        (goes_on,) = inline(code, eqn.params["cond_jaxpr"], [*operands[:first], *state])
        # A vmap inside the function gives a loop a condition for each item.
        each = [goes_on[index] for index in code.each(goes_on.shape)]
        code.emit(f"if (!({' || '.join(each) or 'false'})) break;")
        moved = inline(code, eqn.params["body_jaxpr"], [*operands[first:second], *state])
        carry.write([_where(goes_on, *pair) for pair in zip(moved, state, strict=True)])
    return carry.read()


def _where(goes_on: Array, new: Array, old: Array) -> Array:
    def element(i: Any) -> str:
        condition = goes_on[i[: len(goes_on.shape)]] if goes_on.shape else True
        return new.code.choose(new.dtype, condition, lambda: new[i], lambda: old[i])

    return Array(new.code, new.shape, new.dtype, element)


@rule("cond")
def _switch(code: Code, eqn: Any, which: Array, *operands: Array) -> list[Array]:
    branches, platforms = eqn.params["branches"], eqn.params.get("branches_platforms")
    if platforms:
        if None not in platforms:
            raise Unfit("platform_dependent needs a default here")
        return inline(code, branches[platforms.index(None)], operands)
    results, chosen = [Storage.new(code, var.aval) for var in eqn.outvars], which[()]
    for i, branch in enumerate(branches):
        test = f"if ({chosen} == {i})" if i + 1 < len(branches) else ""
        with code.block(f"{'else ' * (i > 0)}{test}"):
            for storage, x in zip(results, inline(code, branch, operands), strict=True):
                storage.write(x)
    return [storage.read() for storage in results]


rule("platform_index")(
    lambda code, eqn: [Array(code, (), eqn.outvars[0].aval.dtype, lambda _: "0")]
)
