"""Launches one op's kernels on its ragged sizes, and little else, for a sanitizer.

With no argument, it lists the names that it takes.
"""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from support import fused, programs, random_kernels, weights
from support.helpers import ROOT, all_kernel_calls
from support.rankings import hard_rows
from support.table import OPS


def passes(op, *args):
    floats = [x for x in args if x.dtype != jnp.int32]

    def f(*floats):
        return op(*floats, *args[len(floats) :])

    value, pull = jax.vjp(f, *floats)
    return value, jax.jvp(f, floats, floats)[1], pull(value)


def selections(name):
    """Ties and masks, which send the selection down its other paths."""
    select = {
        "top_k": jk.top_k,
        "sample": lambda x, k: jk.sample(
            jax.random.key(0), x, top_k=k, top_p=0.5, min_p=0.1, return_log_probs=k > 50
        ),
    }.get(name)
    sizes = [(7, 3), (1025, 50), (20_001, 50), (20_001, 1500), (9001, 5000)] if select else []
    return [
        (partial(select, k=k), [hard_rows(n, ("bfloat16", "float32")[i % 2])])
        for i, (n, k) in enumerate(sizes)
    ]


def fused_programs():
    """A random program in each layout, with an operand that the items share."""

    def run(seed, layout, *args):
        with fused.laid_out(layout):
            f, has_reverse_mode = programs.program(seed)
            batched = jax.vmap(jk.fuse(f), (0, None))
            return passes(batched, *args) if has_reverse_mode else batched(*args)

    x = np.float32(np.random.default_rng(0).uniform(-0.9, 0.9, (37, 4)))
    return [(partial(run, *case), [x, x[0]]) for case in enumerate(fused.LAYOUTS, 6)]


def users_kernels():
    problems = [
        random_kernels.problem(seed, "float32") for seed in range(random_kernels.SEEDS_PER_ROUND)
    ]
    launchers = jk.Module.from_file(ROOT / "tests/custom/kernels/launchers.cu")
    normalize = launchers.function("normalize", "x(n), gain() -> y(n)", scratch="total()")
    options = {"arguments": "x", "symbols": {"offset": "by"}, "in_place": {"y": "x"}}
    add_offset = launchers.kernel("add_offset", "x(n), by() -> y(n)", grid=1, block=41, **options)
    rows = [np.ones((3, 41), np.float32), np.ones(3, np.float32)]
    # For a single item, XLA would copy scalar zeros from constants, which initcheck takes as unset.
    differentiated = [(jax.vmap(f), [np.stack([x, x]) for x in args]) for f, _, args in problems]
    differentiated.append((add_offset, rows))
    # Its gradient runs the loop again from checkpoints, on a stack from the pool.
    recurrence = jk.Module(
        """__global__ void k(const float* x, float* y, int n) {
          float s = threadIdx.x;
          for (int t = 0; t < n; ++t) s = tanhf(s + x[t]);
          y[threadIdx.x] = s;
        }"""
    ).kernel("k", "x(n) -> y(33)", grid=1, block=33)
    differentiated.append((recurrence, [np.ones((3, 700), np.float32)]))
    return [
        (normalize, rows),
        *((partial(passes, kernel), args) for kernel, args in differentiated),
    ]


def other_paths(name):
    """What the table's entries leave out."""
    rng = np.random.default_rng(0)

    def normal(*shape, dtype="bfloat16"):
        return jnp.asarray(np.asarray(rng.normal(size=shape), jnp.dtype(dtype)))

    def tangent(options, *args):
        return jax.jvp(partial(jk.dot_product_attention, **options), args, args)[1]

    def attention(queries, keys, width, **options):
        return partial(tangent, options), [
            normal(2, queries, 4, width),
            *[normal(2, keys, 2, width)] * 2,
        ]

    def repaired(*args):
        """A hidden NaN takes the slow path of cuDNN's repair."""
        out, pull = jax.vjp(partial(jk.dot_product_attention, is_causal=True), *args)
        return pull(out)

    def modified(queries, dtype):
        """A mask, a bias and both functions. With many queries, dropout and derivatives too."""

        def attend(q, k, v, bias, table):
            return jk.dot_product_attention(
                *(q, k, v, bias, np.arange(201) % 130 < 70),
                mask_mod=lambda b, h, i, j: (i + j + h) // 90 != 2,
                score_mod=lambda x, b, h, i, j: x + table[h, jnp.clip(i - j, 0, 8)],
                dropout_rate=0.1 * (queries > 8),
                dropout_key=jax.random.key(0),
            )

        shapes = (2, queries, 4, 40), *[(2, 201, 2, 40)] * 2, (4, queries, 201), (4, 9)
        args = [normal(*shape, dtype=dtype) for shape in shapes]
        return partial(passes, attend) if queries > 8 else attend, args

    def iterate(x):
        return jax.vmap(lambda x: jk.fixed_point(jk.softmax, x, max_steps=20))(x)

    def packed(width, value_width):
        """All passes of the attention kernels. A NaN in the first document takes their repair."""

        def attend(*args):
            ids = np.int32([np.arange(300) // 77, np.arange(300) // 290])
            return jk.dot_product_attention(*args, segment_ids=ids, is_causal=True, softcap=9.0)

        args = [normal(2, 300, 2, width), normal(2, 300, 1, width), normal(2, 300, 1, value_width)]
        return partial(passes, attend), [args[0].at[0, 0].set(np.nan), *args[1:]]

    if name == "kernel":  # Users' kernels, with their derived tangents and gradients.
        return users_kernels()
    if name == "fuse":
        return fused_programs()
    if name == "dot_product_attention":
        return [
            *(packed(*widths) for widths in [(128, 128), (136, 72), (256, 200), (520, 264)]),
            # On Hopper, these have the gradient in five GEMMs, and the second a staged bias.
            (
                partial(passes, partial(jk.dot_product_attention, sinks=np.zeros(4))),
                attention(133, 777, 72)[1],
            ),
            (
                partial(passes, jk.dot_product_attention),
                [*attention(133, 776, 40)[1], normal(133, 776)],
            ),
            attention(
                257, 131, 72, local_window_size=(200, 0), key_value_seq_lengths=np.array([0, 99])
            ),
            attention(65, 391, 40, local_window_size=(7, 150)),
            (
                partial(jk.dot_product_attention, key_value_seq_lengths=np.array([0, 999])),
                attention(1, 1001, 72)[1],
            ),
            (repaired, [x.at[0, 50].set(np.nan) for x in attention(65, 391, 40)[1]]),
            *map(modified, (3, 133, 133), ("float16", "bfloat16", "float32")),
        ]
    if name == "linear_attention":  # Whole tiles, a reset to repair, and a sequence that is split.
        entries = [entry for entry in OPS if entry.target_name == "recurrent_attention"]
        problems = [
            (partial(passes, entry.op), entry.arguments((1,), core, "float16"))
            for entry in entries
            for core in [(130, 128, 1, 2, 128), (1570, 24, 1, 3, 40)]
        ]
        problems[0][1][2] = problems[0][1][2].at[0, 0].set(np.nan)
        return problems
    if name in ("ragged_dot", "moe"):
        entry, *variants = (entry for entry in OPS if entry.name == name)
        large = (700, 136, 264, 5) if name == "ragged_dot" else (600, 72, 136, 5, 2)
        # The table's own functions ask for a precision that keeps float32 off the tensor cores.
        op = jk.ragged_dot if name == "ragged_dot" else lambda *x: jk.moe(*x[:3], x[4], x[3])
        return (
            [(partial(passes, op), entry.arguments((), large, "float32"))]
            + [
                (partial(passes, entry.op), entry.arguments((2,), core, "bfloat16"))
                for core in [*entry.ragged, large]
            ]
            + [(partial(passes, x.op), x.arguments((), large, "float16")) for x in variants]
        )
    if name == "linear":  # Quantised weights: each tiling, a split, groups, and a widened weight.

        def linear(format, rows, shape, **options):
            weight = weights.drawn(format, shape, "bfloat16", **options).quantized
            if len(shape) == 2:
                return partial(passes, partial(jk.linear, weight=weight)), [normal(rows, shape[0])]
            op = partial(jk.ragged_dot, rhs=weight, group_sizes=np.int32([9, 0, rows - 12]))
            return partial(passes, op), [normal(rows, shape[1])]

        return [
            *(linear(format, 5, (2200, 70)) for format in weights.FORMATS),
            *(linear("int4", rows, (900, 210)) for rows in (13, 29, 50, 140)),
            linear("int4", 769, (130, 70), group_size=32, has_zero_points=True),
            linear("int8", 3, (70, 51_000)),
            linear("mxfp4", 100, (130, 24_000)),
            (
                partial(
                    passes, partial(jk.linear, weight=weights.drawn("nf4", (130, 70)).quantized)
                ),
                [normal(5, 130, dtype="float32")],
            ),
            linear("fp8", 40, (3, 130, 70)),
            linear("nf4", 2400, (3, 130, 70)),
        ]
    if name == "linear_cross_entropy":
        labels = np.int32([0, 70_000, -100])
        mean = partial(jk.linear_cross_entropy, reduction="mean", transposed=True)
        return [
            # Rows that a cluster holds, and then exponentials that have to be rescaled.
            (partial(passes, jk.linear_cross_entropy), [normal(3, 7), normal(7, 70_001), labels]),
            *(
                (
                    partial(passes, mean),
                    [
                        normal(131, 72, dtype=t),
                        normal(2309, 72, dtype=t) * 2,
                        np.arange(131, dtype=np.int32),
                    ],
                )
                for t in ("bfloat16", "float32")
            ),
        ]
    if name == "segment_sum":  # The table's sums are deterministic.
        ids = np.int32(rng.integers(-9, 999, 4099) * (rng.random(4099) < 0.7))
        total = partial(jk.segment_sum, num_segments=990)
        return [(total, [normal(4099, width, dtype="float32"), ids]) for width in (3, 12, 132)]
    if name == "nearest_centroid":
        sizes = (129, 33, 130, "bfloat16"), (300, 128, 257, "float32"), (131, 777, 3, "float32")
        sizes += ((40_001, 72, 257, "float16"),)  # Enough for the persistent kernel.
        return [
            (jk.nearest_centroid, [normal(n, d, dtype=t), normal(k, d, dtype=t)])
            for n, d, k, t in sizes
        ]
    return [(iterate, [normal(3, 2051, dtype="float32")])] if name == "fixed_point" else []


def generation():
    """Caches with bad lengths and pages, layers for few rows, and single steps."""
    rng = np.random.default_rng(0)

    def normal(*shape, dtype="bfloat16"):
        return jnp.asarray(np.asarray(rng.normal(size=shape), jnp.dtype(dtype)))

    def cached(page, tokens, width, stored="bfloat16", value_size=None):
        room = 80 * (page or 4)
        table = np.int32(rng.permutation(400).reshape(5, -1))
        table[1, 0], table[2, -1] = 400, -1
        lengths = np.int32([room - tokens, 9, 200, room, -2])
        cache = [
            normal(*((400, page) if page else (5, room)), 2, width, dtype=stored) for _ in "kv"
        ]
        new = [normal(5, tokens, heads, width) for heads in (6, 2, 2)]
        if value_size:
            new[2] = cache[1] = None
        options = {"page_table": table if page else None, "value_size": value_size}
        options |= {"key_norm": normal(width), "rope": [normal(5, tokens, 8, dtype="float32")] * 2}
        return partial(jk.cached_attention, **options), [*new, cache, lengths]

    def layer(rows, inputs, transposed, format=None):
        pair = [normal(*(inputs, 200)[:: -1 if transposed else 1]) for _ in "gu"]
        pair = tuple(
            weights.drawn(format, w.shape, "bfloat16").quantized if format else w for w in pair
        )
        options = {"norm": normal(inputs), "residual": normal(rows, 200), "transposed": transposed}
        return partial(jk.linear, activation="swiglu", **options), [
            normal(rows, inputs),
            pair,
            normal(400),
        ]

    def experts(transposed):
        ids, gates = np.int32([[3, 8, -1, 7]]), np.ones((1, 4), np.float32)
        weights = [
            normal(8, *shape[:: -1 if transposed else 1]) for shape in ((520, 144), (72, 520))
        ]
        return partial(jk.moe, transposed=transposed), [normal(1, 520), *weights, ids, gates]

    def step(width):
        gates = [normal(3, 1, 4, dtype="float32")] * 2

        def rule(initial, *args):
            return jk.gated_delta_rule(*args, normalize_qk=True, initial=initial)

        state = normal(3, 4, width, 44, dtype="float32")
        return rule, [state, *[normal(3, 1, 2, width)] * 2, normal(3, 1, 4, 44), *gates]

    return [
        *(
            cached(*x)
            for x in [(16, 1, 128), (5, 3, 40), (0, 2, 64, "float8_e4m3fn"), (16, 70, 64)]
        ),
        cached(16, 1, 576, value_size=512),
        *(layer(*x) for x in [(1, 1096, True), (9, 520, True), (3, 1096, False), (50, 1096, True)]),
        layer(5, 1096, False, "int4"),
        *map(experts, (False, True)),
        *map(step, (37, 128)),
    ]


def fp8():
    """Ragged groups with a gap, and a gated layer."""

    def ones(*shape):
        return jnp.ones(shape, "bfloat16")

    sizes = np.int32([131, 0, 2, 150])
    ragged = partial(jk.ragged_dot, group_sizes=sizes, precision="fp8")
    layer = partial(jk.linear, activation="swiglu", precision="fp8")
    ids = np.int32(np.arange(400).reshape(200, 2) % 5 - 1)

    def experts(x, gate, up, down, gates):
        return jk.moe(x, (gate, up), down, ids, gates, precision="fp8")

    return [
        (
            partial(passes, experts),
            [ones(200, 72), *[ones(3, 72, 128)] * 2, ones(3, 128, 72), ones(200, 2)],
        ),
        (partial(passes, ragged), [ones(300, 136), ones(4, 136, 328)]),
        (partial(passes, layer), [ones(200, 264), ones(264, 768)]),
    ]


def _has_kernels(entry):
    return entry.targets("fwd") or entry.emulated_handlers == "logits"


def main(name):
    problems = (
        selections(name)
        + {"generation": generation, "fp8": fp8}.get(name, partial(other_paths, name))()
        + [
            (
                partial(passes, entry.op),
                entry.arguments((3,), core, ("bfloat16", "float32")[(i + j) % 2]),
            )
            for i, entry in enumerate(x for x in OPS if x.name == name and _has_kernels(x))
            for j, core in enumerate(entry.ragged)
        ]
    )
    # One program, since under a sanitizer compiling takes longer than running.
    program = jax.jit(lambda every: [run(*a) for (run, _), a in zip(problems, every, strict=True)])
    arguments = [args for _, args in problems]
    with jk.implementation("kernel"):
        compiled = program.lower(arguments).compile()
    jax.device_get(compiled(arguments))
    print(all_kernel_calls(compiled.as_text()).total(), "calls on", jax.default_backend())


if __name__ == "__main__":
    if sys.argv[1:]:
        main(sys.argv[1])
    else:
        print(
            *dict.fromkeys(x.name for x in OPS),
            "sample",
            "generation",
            "fp8",
            "fixed_point",
            "fuse",
            "kernel",
        )
