"""Pieces of work to time, each with the kernels' own estimate of it."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

import tensorserve
from tensorserve.kernels.contraction import moves, order
from tensorserve.kernels.contraction.cuts import spill_nanoseconds
from tensorserve.kernels.contraction.labels import Sizes
from tensorserve.kernels.pooling.geometry import adaptive, identity, sliding, whole, window_count
from tensorserve.kernels.pooling.reductions import Lines, cpu_reductions
from tensorserve.kernels.runtime import Graph, costs, get_runtime
from tensorserve.kernels.runtime.costs import contraction, pooling, shuffle
from tensorserve.kernels.shuffle import permutations, reordering
from tensorserve.kernels.sums import sum_middle

F4, F8, I4, I8, U1, I2 = map(np.dtype, ("f4", "f8", "i4", "i8", "u1", "i2"))


class Sample(NamedTuple):
    label: str
    estimate: Callable[[], float]
    """In nanoseconds, from the constants as they are when it is called."""
    run: Callable[[], object]
    baseline: Callable[[], object] | None = None
    """What `run` also does and the estimate leaves out."""
    pause: float = 0
    """Seconds to wait before each run."""


def _runner(build, *shapes, dtype=F4, threaded=False) -> Callable[[], object]:
    graph = Graph()
    program = graph.finish(build(graph, *[graph.input(dtype) for _ in shapes]))
    arrays = [np.ones(shape, dtype) for shape in shapes]
    return partial(get_runtime().host.run, program, *arrays, threaded=threaded)


def _operator(name, **attributes):
    return lambda graph, *inputs: graph.op(name, *inputs, **attributes)


def _graph(label, estimate, build, *shapes, **options) -> Sample:
    """The call itself costs the same for every graph, so no estimate counts it."""
    label = f"{label} {' '.join(map(str, shapes))} {options.get('dtype', F4)}"
    return Sample(label, estimate, _runner(build, *shapes, **options), _runner(_operator("Neg"), 1))


def _linear(*terms) -> Callable[[], float]:
    """Of (count, module, name), for constants that the kernels use with no formula to call."""
    return lambda: sum(count * getattr(module, name) for count, module, name in terms)


def elementwise() -> Iterator[Sample]:
    def chain(count, graph, x):
        for _ in range(count):
            x = graph.op("Mul", x, graph.constant(1, x.dtype))
        return x

    for count, size, dtype in itertools.product([8, 24], [1, 20_000, 100_000], [F4, F8]):
        passed = count * size * dtype.itemsize
        estimate = _linear((count, costs, "NODE"), (passed, costs, "PASS_BYTE"))
        yield _graph(f"{count} nodes", estimate, partial(chain, count), size, dtype=dtype)
    for rows, run in itertools.product([5000, 20_000], [2, 5, 12]):
        estimate = _linear((rows, costs, "INNER_LOOP"), (4 * rows * run, costs, "PASS_BYTE"))
        yield _graph("broadcast", estimate, _operator("Mul"), (rows, run), run)


def _product(batch, rows, inner, columns, dtype, flags=(False, False)) -> Sample:
    left, right = ((rows, inner), (inner, columns))
    shapes = [
        (batch, *each[:: -1 if flag else 1])
        for each, flag in zip((left, right), flags, strict=True)
    ]
    fused = _operator("FusedMatMul", transA=int(flags[0]), transB=int(flags[1]))
    estimate = partial(costs.matmul_time, batch, rows, inner, columns, dtype, flags)
    build = fused if any(flags) else _operator("MatMul")
    return _graph(f"product {flags}", estimate, build, *shapes, dtype=dtype)


def _random_products(count, dtypes, transposes) -> Iterator[Sample]:
    rng = np.random.default_rng(0)
    for _ in range(count):
        sides = rng.choice([1, 1, 2, 4, 7, 8, 16, 24, 60, 128, 250], 3).tolist()
        rows, inner, columns = sides
        each = max(rows * inner + inner * columns + rows * columns, 200, math.prod(sides) // 20)
        flags = tuple((rng.random(2) < 0.3 * transposes).tolist())
        yield _product(max(1, 150_000 // each), *sides, dtypes[rng.integers(len(dtypes))], flags)


def float_products() -> Iterator[Sample]:
    yield from _random_products(100, [F4, F4, F8], transposes=True)
    for outer, length in [(40_000, 2), (20_000, 6), (4000, 30), (500, 200), (100, 1000), (9000, 9)]:

        def total(graph, x, outer=outer, length=length):
            return sum_middle(graph, x, outer, length, 1, F8).value

        estimate = partial(costs.sum_time, outer, length, 1, F8)
        yield _graph("sum", estimate, total, (outer, length), dtype=F8)


def integer_products() -> Iterator[Sample]:
    return _random_products(30, [I4, I8], transposes=False)


def transposes() -> Iterator[Sample]:
    shapes = [(1, 300, 500), (1, 256, 512), (1, 50_000, 3), (2, 9000, 8), (2000, 5, 6)]
    shapes += [(1, 128, 1024), (4, 100, 350), (1, 2, 70_000), (1000, 4, 4), (3, 20, 2000)]
    for shape, dtype in itertools.product(shapes, [F4, F8, U1]):
        estimate = partial(costs.transpose_time, *shape, dtype)
        yield _graph(
            "transpose", estimate, _operator("Transpose", perm=[0, 2, 1]), shape, dtype=dtype
        )


def threads() -> Iterator[Sample]:
    workers = get_runtime().host.workers
    if workers.threads == 1:
        return
    graph = Graph()
    program, x = graph.finish(graph.op("Neg", graph.input(F4))), np.ones(200_000, F4)

    def in_tiles(count):
        out, tiles = np.empty_like(x), np.array_split(np.arange(x.size), count)
        tiles = [slice(tile[0], tile[-1] + 1) for tile in tiles]
        run_into = get_runtime().host.run_into
        return lambda: workers.for_each(lambda at: run_into(program, [x[at]], out[at]), tiles)

    for rounds in (1, 2, 3, 4, 8, 16):
        estimate = _linear((1, costs, "PARALLEL_NANOSECONDS"), (rounds, costs, "PIECE_NANOSECONDS"))
        yield Sample(
            f"{rounds} rounds of tiles", estimate, in_tiles(rounds * workers.threads), pause=1e-3
        )


def _window(length, kernel, stride, padding=0):
    count = window_count(length, kernel, stride, padding, ceil_mode=False)
    return sliding(length, kernel, stride, (padding, padding), count, counts_pads=False)


def _reductions(lines: Lines, *kinds: str) -> Iterator[Sample]:
    for index, way in enumerate(cpu_reductions(lines)):
        if type(way).__name__ in kinds:
            sizes = [(axis.length, axis.kernel, axis.stride) for axis in lines.axes]
            yield _graph(
                f"{type(way).__name__} {lines.mode} {lines.outer} {sizes} {lines.inner}",
                lambda index=index: cpu_reductions(lines)[index].nanoseconds,
                lambda graph, x, way=way: way.emit(graph, x)[0],
                lines.outer * lines.length * lines.inner,
                dtype=lines.dtype,
            )


def pooling_steps() -> Iterator[Sample]:
    windows = [(3, 1, 1), (3, 2, 1), (2, 2, 0), (9, 1, 0)]
    views = [(3000, 24, 1), (1500, 200, 1), (800, 40, 3), (6, 60, 200), (1, 30, 10_000)]
    for (outer, length, inner), window in itertools.product(views, windows):
        for dtype, mode in [(F4, "mean"), (F8, "max")]:
            lines = Lines(outer, (_window(length, *window),), inner, dtype, mode)
            yield from _reductions(lines, "Shifts")
    for outer, length, inner in views:
        yield from _reductions(Lines(outer, (adaptive(length, 7),), inner, F4, "max"), "Gathered")
        for dtype in (F4, F8, U1):
            yield from _reductions(Lines(outer, (whole(length),), inner, dtype, "max"), "Total")
    for outer, windows, mode in itertools.product([1, 3], [7, 300], ["mean", "max"]):
        yield from _reductions(Lines(outer, (adaptive(100_003, windows),), 1, F4, mode), "Picked")
    for size in (50_000, 100_000, 300_000, 500_000):
        cast = _linear((size, pooling, "CAST_ELEMENT"))
        yield _graph("cast", cast, lambda graph, x: graph.cast(x, F4), size, dtype=I2)
        x = np.ones(size, F4)
        yield Sample(f"scan {size}", _linear((x.nbytes, pooling, "SCANNED_BYTE")), x.min, x[:1].min)


def native_pooling() -> Iterator[Sample]:
    """MaxPool, whose loops AveragePool shares."""
    windows = [(2, 2), (3, 2, 1), (3, 1, 1), (5, 1, 2), (3, 3), (6, 4), (7, 1)]
    for length, window in itertools.product([7, 14, 55, 128], windows):
        axis = _window(length, *window)
        for axes in ((axis, axis), (identity(9), axis), (_window(8, *window), axis, axis)):
            planes = max(1, 40_000 // math.prod(each.length for each in axes))
            yield from _reductions(Lines(planes, axes, 1, F4, "max"), "MaxPool")


def shuffles() -> Iterator[Sample]:
    rng, runtime = np.random.default_rng(0), get_runtime().host
    for rows, length, words in [(40, 500, 2), (20, 400, 10), (8, 100, 100), (2, 50, 2000)]:
        source, perm = np.ones((rows, length, words), F8), rng.permutation(length)
        run = partial(runtime.run, reordering.gather_program("Gather", F8), source, perm)
        yield Sample(f"blocks {source.shape}", partial(reordering.moving_time, source, True), run)
    for shape in [(100, 1000, 1), (300, 300, 1), (1, 100_000, 1), (30, 2000, 2)]:
        source = np.ones(shape, F4)
        indices = reordering.word_indices(rng.permutation(shape[1]), source, len(source))[None]
        program = reordering.gather_program("GatherElements", F4)
        run = partial(runtime.run, program, source.reshape(1, -1), indices)
        yield Sample(f"words {shape}", partial(reordering.moving_time, source, False), run)
    for shape, dtype in itertools.product([(400, 500), (4080, 48)], [U1, np.dtype("f2")]):
        x, perm = np.ones(shape, dtype), rng.permutation(shape[1])
        run = partial(runtime.run, reordering.transposing_program(dtype), x, perm)
        yield Sample(
            f"narrow {shape} {dtype}", _linear((x.nbytes, shuffle, "TRANSPOSED_BYTE")), run
        )
    for length in (6_000_000, 8_000_000):
        draw = partial(permutations.draw, 0, length)
        yield Sample(f"draw {length}", _linear((length, shuffle, "DRAW_INDEX")), draw)
        invert = partial(permutations.invert, draw())
        yield Sample(f"invert {length}", _linear((length, shuffle, "SCATTER_INDEX")), invert)


def contractions() -> Iterator[Sample]:
    shapes = [(2, 2, 2), (200, 100, 3), (60, 50, 40), (3, 128, 256), (2, 2000, 50), (2, 256, 512)]
    for shape, target in itertools.product(shapes, ["bac", "acb"]):
        sizes, x = Sizes(dict(zip("abc", shape, strict=True))), np.ones(shape, F4)
        moved = x.transpose(["abc".index(label) for label in target])
        estimate = partial(moves._copy_time, "abc", target, sizes, F4)
        yield Sample(f"copy {shape} to {target}", estimate, moved.copy)
    for size in (100_000, 150_000, 300_000, 400_000):
        whole_numbers = np.ones(size, I8)
        cast = _runner(lambda graph, x: graph.cast(x, F8), size, dtype=I8)
        yield Sample(
            f"scan and cast {size}",
            _linear((size, contraction, "SCAN_AND_CAST")),
            lambda x=whole_numbers, cast=cast: (x.min(), x.max(), cast()),
        )

        def total(graph, x, size=size):
            return sum_middle(graph, graph.op("Neg", x), 1, 4, size // 4, F4).value

        yield _graph("partial sums", _linear((size, contraction, "PARTIAL_SUM")), total, size)
    for megabytes in (8, 16, 32, 64):
        # Two passes over one large tensor, less the same over many small ones.
        twice = partial(_runner, lambda graph, x: graph.op("Neg", graph.op("Neg", x)))
        small, estimate = twice(2**18), partial(spill_nanoseconds, megabytes * 2**20)

        def pieces(small=small, count=megabytes):
            for _ in range(count):
                small()

        yield Sample(f"spill {megabytes} MB", estimate, twice(megabytes * 2**18), pieces)
    swap = _operator("Transpose", perm=[0, 2, 1])
    for shape in [(500, 8, 8), (200, 16, 16), (100, 32, 32), (300, 12, 20)]:
        alone, shared = (_runner(swap, shape, threaded=each) for each in (False, True))
        waking = _linear((shape[0], contraction, "THREADED_SWAP_MATRIX"))
        yield Sample(f"waking for {shape}", waking, shared, alone)
    for shape in [(1, 600, 700), (1, 900, 500), (1, 1000, 1000), (1, 700, 1100)]:
        alone, shared = (_runner(swap, shape, threaded=each) for each in (False, True))
        count = min(get_runtime().host.workers.threads, costs.SHORT_JOB_THREADS)
        saved = _linear((math.prod(shape) * (1 - 1 / count), contraction, "SHARED_SWAP"))
        yield Sample(f"threads' saving on {shape}", saved, alone, shared)
    lengths = itertools.count(50)
    for count in (2, 3, 4, 6, 8, 12):
        ring = ",".join(chr(97 + i) + chr(97 + (i + 1) % count) for i in range(count)) + "->"

        def plan(ring=ring, count=count):
            return tensorserve.einsum_plan(ring, *[(next(lengths),) * 2] * count)

        yield Sample(f"planning {count}", partial(order.planning_nanoseconds, count), plan)


FAMILIES = [
    elementwise,
    float_products,
    integer_products,
    transposes,
    threads,
    pooling_steps,
    native_pooling,
    shuffles,
    contractions,
]
"""A constant is fitted to the first family whose estimates use it."""


def nanoseconds(call: Callable[[], object], pause: float = 0) -> float:
    """The least of a few runs, since whatever else the machine does only adds time."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < 15 and sum(times) < 5e6):
        if pause:
            time.sleep(pause)
        start = time.perf_counter_ns()
        call()
        times.append(time.perf_counter_ns() - start)
    return min(times)
