"""Reports what each jaxkern call in a function runs."""

import collections
import contextlib
import functools
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax

from jaxkern import _jaxpr
from jaxkern._primitive import compat, reference, rehearsal, rules, selection, settings
from jaxkern._primitive.op import PASS_NAMES, Problem, Rule

_NOTE_PREFIX = "jaxkern: "
_KERNEL = re.compile(r"\b(jaxkern_\w+) on \w+")
_T = TypeVar("_T")


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> str:
    """Lists each jaxkern call in `fn(*args, **kwargs)`: the kernel that runs, or why none does.

    `fn` is traced and not run, so arguments may be `jax.ShapeDtypeStruct`s. The platform is that
    of the first array among them, or else JAX's default. With several devices it is compiled too.

    >>> with jk.implementation("reference"):
    ...     print(jk.explain(jk.rms_norm, jnp.ones((8, 64))))
    rms_norm value float32[8,64]: plain JAX, because the implementation is 'reference'
    """
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {i: x for i, x in enumerate(leaves) if hasattr(x, "shape")}

    def call_with(arrays: dict[int, jax.Array]) -> Any:
        args, kwargs = jax.tree.unflatten(tree, [arrays.get(i, x) for i, x in enumerate(leaves)])
        return fn(*args, **kwargs)

    with settings.explaining(True):
        lines = list(describe(call_with, [arrays], compat.platform_of(leaves)))
    if _is_on_several_devices(leaves) and any(map(_KERNEL.search, lines)):
        # Some ops use no kernel once they are sharded, and only the compiler knows the shardings.
        with contextlib.suppress(ValueError, NotImplementedError):  # The lines say what raises.
            compiled = jax.jit(call_with).lower(arrays).compile().as_text() or ""
            lines = [_KERNEL.sub(functools.partial(_if_called, compiled), line) for line in lines]
    counts = collections.Counter(lines)
    text = "\n".join(
        line if n == 1 else re.sub("$", f" ({n} calls)", line, count=1, flags=re.MULTILINE)
        for line, n in counts.items()
    )
    return text or "no jaxkern calls"


def _is_on_several_devices(leaves: Sequence[Any]) -> bool:
    shardings = [getattr(x, "sharding", None) for x in leaves]
    counts = [sharding.num_devices for sharding in shardings if sharding]
    return max([jax.sharding.get_abstract_mesh().size, *counts]) > 1


def _if_called(compiled: str, kernel: re.Match[str]) -> str:
    if f'custom_call_target="{kernel[1]}"' in compiled:
        return kernel[0]
    return "plain JAX on each shard, because the kernel does not serve this sharding"


def describe(fn: Callable[..., Any], args: Sequence[Any], platform: str) -> Iterator[str]:
    """A line for each call that `fn(*args)` needs. Like lowering, it raises if one has no rule."""
    jaxpr = _jaxpr.open_jaxpr(jax.make_jaxpr(fn)(*args))
    yield from _notes_in(jaxpr)
    for call, avals in rules.calls_in(_jaxpr.without_dead_code(jaxpr)):
        problem = Problem(call, avals, platform)
        selected = selection.select(problem)
        heading = _heading(call.op.name, PASS_NAMES[call.kind], avals[0])
        kernels = [f"\n  {kernel}" for kernel in rehearsal.kernels_of(problem)]
        yield f"{heading}: {_outcome(problem, selected)}{''.join(kernels)}"
        if isinstance(rule := selected.implementation, Rule):
            derivative = functools.partial(rule.run, problem)
            by_rule = functools.partial(reference.evaluate, call, derivative=derivative)
            types = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
            yield from (textwrap.indent(line, "  ") for line in describe(by_rule, types, platform))


def note(name: str, operand: compat.Shaped, path: str, results: _T) -> _T:
    """`results`, tagged so that `explain` reports `path` for a function that binds no primitive."""
    return remark(f"{_heading(name, 'value', operand)}: {path}", results)


def remark(line: str, x: _T) -> _T:
    """`x`, tagged so that `explain` prints `line`."""
    return compat.tag(x, _NOTE_PREFIX + line) if settings.explaining.value else x


def _heading(name: str, pass_name: str, operand: compat.Shaped) -> str:
    return f"{name} {pass_name} {operand.dtype}[{','.join(map(str, operand.shape))}]"


def _outcome(problem: Problem, selected: selection.Selection) -> str:
    chosen = selected.implementation
    if isinstance(chosen, Rule):
        return f"by {chosen.name}"
    if chosen is None:
        name = "raises" if selected.is_error else "plain JAX"
    else:
        name = chosen.name or f"{problem.call.target} on {problem.platform}"
        name = f"{name} {chosen.detail(problem)}" if chosen.detail else name
    return f"{name}, because {selected.reason}" if selected.reason else name


def _notes_in(jaxpr: _jaxpr.Jaxpr) -> list[str]:
    # Each leaf of a result has the same tag.
    labels = dict.fromkeys(_jaxpr.tag_of(eqn) or "" for eqn in _jaxpr.equations(jaxpr))
    return [label.removeprefix(_NOTE_PREFIX) for label in labels if label.startswith(_NOTE_PREFIX)]
