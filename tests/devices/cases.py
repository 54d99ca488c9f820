"""A small call for every lowering that a GPU can be given."""

import numpy as np

import tensorserve


def random(*shape, dtype="float32"):
    draw = np.random.default_rng(shape)
    values = draw.standard_normal(shape) * (20 if np.dtype(dtype).kind in "iu" else 1)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * draw.standard_normal(shape)
    return values.astype(dtype)


def einsum(equation, dtype="float32", length=3):
    terms = equation.partition("->")[0].split(",")
    dtypes = dtype if isinstance(dtype, tuple) else [dtype] * len(terms)
    operands = [random(*[length] * len(t), dtype=d) for t, d in zip(terms, dtypes, strict=True)]
    return lambda: tensorserve.einsum(equation, *operands)


def avg_pool3d(*arguments, dtype="float32", **options):
    return lambda: tensorserve.avg_pool3d(random(2, 9, 8, 11, dtype=dtype), *arguments, **options)


def pool(*arguments, dtype="float32", nan=False, **options):
    x = random(2, 9, 8, 40, dtype=dtype)
    if nan:
        x[0, 2, 3, 4], x[1, 5, 5, 5] = np.nan, np.inf
    return lambda: tensorserve.pool(x, *arguments, **options)


def shuffle(axis, dtype="float32"):
    return lambda: tensorserve.shuffle_dim(random(5, 6, 7, dtype=dtype), axis, seed=1)


FLOAT32 = {
    "avg_pool3d": avg_pool3d(2, 2),
    "avg_pool3d overlapping": avg_pool3d(3, 1),
    "avg_pool3d same": avg_pool3d(7, 2, "same", count_include_pad=False),
    "avg_pool3d ceil": avg_pool3d(3, 2, "pad", 1, ceil_mode=True),
    "avg_pool3d global": avg_pool3d((9, 8, 11)),
    "pool mean": pool((3, 3), 2, padding=1),
    "pool mean of a long window": pool((37,), 1),
    "pool max": pool((2, 3, 3), 2, "max", ceil_mode=True),
    "pool min": pool(3, 1, "min", padding=1, axes=(1,)),
    "pool max with NaN": pool((2, 2), mode="max", nan=True),
    "pool adaptive mean": pool(output_size=(4, 3, 7)),
    "pool adaptive max": pool(output_size=(5, 7), mode="max"),
    "pool global max": pool(output_size=(1, 1), mode="max"),
    "einsum product": einsum("ij,jk->ik"),
    "einsum transposed": einsum("bji,kjb->kbi"),
    "einsum chain": einsum("ab,bc,cd,de->ea"),
    "einsum diagonal": einsum("iij,jkk->ik"),
    "einsum sum": einsum("ijk->j"),
    "einsum long sum": einsum("i->", length=70_000),
    "einsum elementwise": einsum("ij,j,i->ij"),
    "einsum of nine axes": einsum("acegi,bdfh->abcdefghi", length=2),
    "einsum of twelve axes": einsum("acegikz,zbdfhjl->lkjihgfedcba", length=2),
    "einsum complex": einsum("ij,jk->ki", "complex64"),
}
OTHERS = {
    "einsum of int16 by float32": einsum("ij,jk->ik", ("int16", "float32")),
    "einsum of float32 by int16": einsum("ij,jk->ik", ("float32", "int16")),
    "avg_pool3d float16": avg_pool3d(3, 2, dtype="float16"),
    "avg_pool3d float64": avg_pool3d(3, 2, dtype="float64"),
    "pool mean of uint8": pool((2, 2), dtype="uint8"),
    "pool mean of int32": pool((2, 2), dtype="int32"),
    "pool max of int64": pool((2, 2), mode="max", dtype="int64"),
    "pool max float16": pool((2, 2), mode="max", dtype="float16"),
    "einsum float16": einsum("ij,jk->ik", "float16"),
    "einsum float64": einsum("ij,kj,k->i", "float64"),
    "einsum complex128": einsum("ij,jk->ki", "complex128"),
    "einsum int64": einsum("ij,jk->ik", "int64"),
    "einsum bool": einsum("ij,jk->ik", "bool"),
    "einsum of int32 by float32": einsum("ij,jk->ik", ("int32", "float32")),
    "einsum of float32 by int32": einsum("ij,jk->ik", ("float32", "int32")),
    "einsum reordering": einsum("ijk->kij"),
    "einsum of nothing": einsum("ij,jk->ik", length=0),
    "shuffle": shuffle(1),
    "shuffle of the last axis": shuffle(2, "uint8"),
}
"""Which of these a GPU computes depends on the GPU."""
CASES = FLOAT32 | OTHERS
