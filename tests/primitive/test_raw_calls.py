"""Whatever a raw `ffi_call` gets wrong is an error that names the target, and never a crash."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import three_passes
from support.table import MAIN_OPS

import jaxkern as jk
from jaxkern._primitive.signature import parse_slots

# Operands that a pass is handed and does not need.
UNREAD = {("jaxkern_layer_norm_jvp", "bias"), ("jaxkern_layer_norm_vjp", "bias")}


def raw_calls(entry, monkeypatch):
    """The calls that an op's passes make: a target, result types, operand types and attributes."""
    calls, ffi_call = [], jax.ffi.ffi_call

    def recording(target, results, **options):
        def call(*operands, **attributes):
            calls.append((target, results, [jax.typeof(x) for x in operands], options, attributes))
            return ffi_call(target, results, **options)(*operands, **attributes)

        return call

    with monkeypatch.context() as patch:
        patch.setattr(jax.ffi, "ffi_call", recording)
        jax.jit(three_passes(entry.op)).lower(*entry.arguments((3, 7)))
    return list({call[0]: call for call in calls}.values())


@pytest.mark.quick(4)
@pytest.mark.parametrize("entry", [e for e in MAIN_OPS if e.targets("fwd")], ids=lambda e: e.name)
def test_each_array_is_checked(entry, monkeypatch):
    calls = raw_calls(entry, monkeypatch)
    assert calls
    for target, results, operands, options, attributes in calls:
        if options["input_output_aliases"]:
            continue
        for i, name in enumerate(f"{attributes['operands']} {attributes['results']}".split()):
            arrays = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (*operands, *results)]
            shape, dtype = arrays[i].shape, arrays[i].dtype
            # Each in turn has another dtype, or one axis too many.
            arrays[i] = jax.ShapeDtypeStruct(
                *((shape, jnp.int8) if i % 2 else ((*shape, 2), dtype))
            )
            zeros = [np.zeros(x.shape, x.dtype) for x in arrays[: len(operands)]]
            try:
                jax.block_until_ready(
                    jax.ffi.ffi_call(target, arrays[len(operands) :])(*zeros, **attributes)
                )
            except (ValueError, jax.errors.JaxRuntimeError) as error:
                assert target in str(error)
            else:
                assert (target, name) in UNREAD


TOKENS = [*"xyn02(),: é", "->", "int32", "x(n)", "y(n)"]
names = st.text("abn_", min_size=1, max_size=4)
slots = st.tuples(
    names, st.lists(names | st.integers(1, 99).map(str), max_size=3), st.none() | st.just("int32")
)


@given(st.lists(slots, max_size=4), st.sampled_from(["", " ", "\n  "]))
def test_a_signature_parses_back(parts, gap):
    text = f",{gap}".join(
        f"{name}({gap}{f',{gap}'.join(core)}){f':{dtype}' if dtype else ''}"
        for name, core, dtype in parts
    )
    assert [(slot.name, list(slot.core), slot.dtype) for slot in parse_slots(text)] == parts


@given(st.lists(st.sampled_from(TOKENS), max_size=9).map("".join))
def test_any_signature_is_accepted_or_named(text):
    module = jk.Module("__global__ void copy(const float* x, float* y, int n) {}")
    try:
        module.kernel("copy", text, grid=1, block=1)
    except (ValueError, TypeError) as error:
        assert str(error).startswith("copy: ")
    else:
        assert text.count("->") == 1 and parse_slots(text.split("->")[1])
