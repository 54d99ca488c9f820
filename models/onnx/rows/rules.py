"""For each operator that can keep rows apart: when it does, and where they are in its outputs."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

from onnx import TensorProto

from tensorserve.models.onnx.rows.values import (
    Sizes,
    Step,
    UnprovenError,
    Value,
    known_shape,
    require,
    unknown,
)

Rule = Callable[[Step], list[Sizes]]
Labels = Sequence[Hashable]


def _only(step: Step, *indices: int) -> int:
    """The one axis on which these inputs have their rows. The other inputs must be shared."""
    require(
        all(each is None or each.shared for i, each in enumerate(step.inputs) if i not in indices)
    )
    axes = {each.axis for i in indices if (each := step.input(i))}
    if len(axes) != 1 or (axis := axes.pop()) is None:
        raise UnprovenError("works across the batch")
    return axis


def _follow(operands: Sequence[tuple[Value | None, Labels]], output: Labels) -> int:
    """As in an einsum: the rows have one label, which is kept and which nothing else spans."""
    given = [(value, labels) for value, labels in operands if value]
    found = {labels[value.axis] for value, labels in given if value.axis is not None}
    require(len(found) == 1 and found <= set(output))
    [rows] = found
    for value, labels in given:
        for axis, (label, size) in enumerate(zip(labels, known_shape(value), strict=True)):
            require(label != rows or axis == value.axis or (size == 1 and value.axis is None))
    return list(output).index(rows)


def _from_the_right(value: Value | None, skipped: int = 0) -> list[Hashable]:
    return list(range(skipped - len(known_shape(value)), 0)) if value else []


def _broadcast(step: Step) -> list[Sizes]:
    operands = [(each, _from_the_right(each)) for each in step.inputs]
    output = max((labels for _, labels in operands), key=len)
    return step.rows_at(_follow(operands, output))


def _same_shape(step: Step) -> list[Sizes]:
    _only(step, 0)
    return [step.shape()] * len(step.inferred)


def _matmul(step: Step, second: int = 1) -> list[Sizes]:
    a, b = step.inputs[0], step.inputs[second]
    for index, each in enumerate(step.inputs):
        # Zero points and scales: one for each row of `a` would tie a row to its place.
        if each and index not in (0, second):
            require(each.shared and known_shape(each)[1:] == ())
            of_a = index == 2 or (second == 3 and index == 1)
            require(not of_a or known_shape(each) in ((), (1,)))
    tall, wide = (["m"] * (len(step.shape(0)) > 1), ["n"] * (len(step.shape(second)) > 1))
    stacks = _from_the_right(a, 2), _from_the_right(b, 2)
    operands = [(a, [*stacks[0], *tall, "k"]), (b, [*stacks[1], "k", *wide])]
    return step.rows_at(_follow(operands, [*max(stacks, key=len), *tall, *wide]))


def _gemm(step: Step) -> list[Sizes]:
    bias = step.input(2)
    operands = [
        (step.input(0), "km" if step.attribute("transA") else "mk"),
        (step.input(1), "nk" if step.attribute("transB") else "kn"),
        (bias, "mn"[2 - len(_from_the_right(bias)) :]),
    ]
    return step.rows_at(_follow(operands, "mn"))


def _einsum(step: Step) -> list[Sizes]:
    def labels(term: str, value: Value | None) -> list[Hashable]:
        front, _, back = term.partition("...")
        return [*front, *_from_the_right(value, len(front + back)), *back]

    terms, arrow, result = step.attribute("equation").decode().replace(" ", "").partition("->")
    require(arrow, "does not spell out its result")
    pairs = zip(step.inputs, terms.split(","), strict=True)
    operands = [(value, labels(term, value)) for value, term in pairs]
    return step.rows_at(_follow(operands, labels(result, step.inferred[0])))


def _others(step: Step, axes: Sequence[int], *inputs: int) -> int:
    """The axis of the rows, which must not be one of those that the operator works along."""
    axis = _only(step, *inputs or [0])
    require(axis not in [each % len(step.shape()) for each in axes])
    return axis


def _along(step: Step, default: int, joins: bool = False) -> list[Sizes]:
    inputs = range(len(step.inputs) if joins else 1)
    return step.rows_at(_others(step, [step.attribute("axis", default)], *inputs))


def _from_axis_on(step: Step, default: int) -> list[Sizes]:
    """The operator works on its axis and all that follow, with weights that are broadcast."""
    axis = _follow(
        [(each, _from_the_right(each)) for each in step.inputs], _from_the_right(step.inputs[0])
    )
    require(_only(step, 0) < step.attribute("axis", default) % len(step.shape()))
    return [step.shape(), *step.rows_at(axis)[1:]] if step.inferred[1:] else [step.shape()]


def _softmax(step: Step) -> list[Sizes]:
    return _from_axis_on(step, 1) if step.opset < 13 else _along(step, -1)


def _without(step: Step, axes: Sequence[int] | None, kept: bool) -> list[Sizes]:
    rank = len(step.shape())
    axis = _others(step, axes or range(rank))
    return step.rows_at(
        axis if kept else axis - len({i % rank for i in axes or ()} & {*range(axis)})
    )


def _reduce(step: Step) -> list[Sizes]:
    return _without(step, step.numbers("axes", 1), step.attribute("keepdims", 1))


def _inserted(step: Step, axes: Sequence[int]) -> list[Sizes]:
    rank = len(step.shape()) + len(axes)
    old = sorted({*range(rank)} - {each % rank for each in axes})
    return step.rows_at(old[_only(step, 0)])


def _transpose(step: Step) -> list[Sizes]:
    order = step.attribute("perm") or range(len(step.shape()))[::-1]
    return step.rows_at(order.index(_only(step, 0)))


def _gather(step: Step) -> list[Sizes]:
    along = step.attribute("axis", 0) % len(step.shape())
    if step.data.shared:
        return step.rows_at(along + _only(step, 1))
    axis = _others(step, [along])
    return step.rows_at(axis if axis < along else axis + len(step.shape(1)) - 1)


def _by_element(step: Step) -> list[Sizes]:
    axis = _others(step, [step.attribute("axis", 0)], *range(len(step.inputs)))
    # Indices may be shorter than the data, and would then reach into an earlier row.
    require(step.shape(1)[axis] == step.rows)
    return step.rows_at(axis)


def _images(step: Step, *inputs: int) -> list[Sizes]:
    """A second output is MaxPool's indices or a batch's statistics, which span the rows."""
    require(_only(step, *inputs or [0]) == 0 and not any(step.node.output[1:]))
    require(not step.attribute("training_mode"))
    return [step.shape()] if step.node.op_type.endswith("Normalization") else step.rows_at(0)


def _quantize(step: Step) -> list[Sizes]:
    scale = step.shape(1)
    require(len(scale) < 2)
    _others(step, [] if scale in ((), (1,)) else [step.attribute("axis", 1)])
    return [step.shape()]


def _recurrent(step: Step) -> list[Sizes]:
    # The sequence, its lengths, and the two initial states.
    wanted = {0: 1, 4: 0, 5: 1, 6: 1}
    require(not step.attribute("layout"))
    require(all(each is None or each.axis == wanted.get(i) for i, each in enumerate(step.inputs)))
    return step.rows_at(2, 1, 1)


def _attention(step: Step) -> list[Sizes]:
    mask = step.input(3)
    require(_only(step, 0, 1, 2, *range(4 if mask and mask.shared else 3, 7)) == 0)
    if mask:
        _follow(
            [(step.inputs[0], [-4, *"abc"][: len(step.shape())]), (mask, _from_the_right(mask))],
            [-4],
        )
    return step.rows_at(0)


def _table(step: Step, ranks: Sequence[int]) -> list[Sizes]:
    """A classical model takes a vector for one sample, and so needs a matrix."""
    require(_only(step, 0) == 0 and len(step.shape()) == 2)
    return [
        (step.rows, *(each.shape[1:] if each.shape else [unknown()] * (rank - 1)))
        for each, rank in zip(step.inferred, ranks, strict=False)
    ]


def _features(step: Step) -> list[Sizes]:
    require(_only(step, 0) == 0 and len(step.shape()) > 1)
    return [step.shape()]


def _extract_features(step: Step) -> list[Sizes]:
    """skl2onnx picks columns with this, and looks labels up."""
    if step.data.shared:
        require(_only(step, 1) == 0 and len(step.shape()) == 1 and set(step.shape(1)[1:]) <= {1})
        return [(1, step.rows)]
    _others(step, [-1])
    return [(*step.shape()[:-1], unknown())]


def _tokens(step: Step, *inputs: int) -> Sizes:
    """(batch, tokens, features), for the layers that ONNX Runtime's optimizer fuses."""
    require(_only(step, *inputs) == 0 and len(step.shape()) > 1)
    require(all(step.shape(i)[0] == step.rows for i in inputs if step.input(i)))
    return step.rows, step.shape()[1], unknown()


def _fused_embedding(step: Step) -> list[Sizes]:
    hidden = _tokens(step, 0, 1, 7, 8)
    # ONNX cannot infer these types, which are not those of the first input.
    floats = Value((step.input(2) or Value()).element_type)
    step.inferred[:] = [floats, Value(TensorProto.INT32), floats][: len(step.inferred)]
    return [hidden, (step.rows,), hidden]


def _fused_attention(step: Step) -> list[Sizes]:
    require(not any(step.node.output[1:]) and not any(step.inputs[4:]))
    return [_tokens(step, 0, 3)]


def _fused_skip(step: Step) -> list[Sizes]:
    _tokens(step, 0, 1)
    require(len(step.shape()) == len(step.shape(1)) and not any(step.node.output[1:3]))
    return [step.shape()] * 4


def _last_axis(step: Step) -> list[Sizes]:
    _others(step, [-1])
    return [(*step.shape()[:-1], step.attribute("N", step.shape()[-1]))]


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


_STANDARD: dict[str, Rule] = {
    **_each(
        """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast CastLike Ceil Celu Clip Cos Cosh
        Dropout Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish
        Neg Not Reciprocal RegexFullMatch Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus
        Softsign Sqrt Swish Tan Tanh ThresholdedRelu""",
        _same_shape,
    ),
    **_each(
        """Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less
        LessOrEqual Max Mean Min Mod Mul Or PRelu Pow StringConcat Sub Sum Where Xor""",
        _broadcast,
    ),
    **_each(
        """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
        ReduceSum ReduceSumSquare""",
        _reduce,
    ),
    **_each(
        """AveragePool BatchNormalization Conv ConvInteger ConvTranspose DepthToSpace
        GlobalAveragePool GlobalLpPool GlobalMaxPool GroupNormalization InstanceNormalization LpPool
        LRN MaxPool QLinearConv SpaceToDepth""",
        _images,
    ),
    **_each(
        "ArgMax ArgMin",
        lambda step: _without(step, [step.attribute("axis", 0)], step.attribute("keepdims", 1)),
    ),
    **_each("Hardmax LogSoftmax Softmax", _softmax),
    **_each(
        "LayerNormalization RMSNormalization SimplifiedLayerNormalization",
        partial(_from_axis_on, default=-1),
    ),
    **_each("LpNormalization TopK", partial(_along, default=-1)),
    **_each("GatherElements ScatterElements", _by_element),
    **_each("MatMul MatMulInteger", _matmul),
    **_each("DequantizeLinear QuantizeLinear", _quantize),
    **_each("GRU LSTM RNN", _recurrent),
    "Attention": _attention,
    "Concat": partial(_along, default=0, joins=True),
    "CumSum": lambda step: step.rows_at(_others(step, step.numbers("axes", 1) or ())),
    "Einsum": _einsum,
    "Gather": _gather,
    "Gemm": _gemm,
    "GridSample": lambda step: _images(step, 0, 1),
    "OneHot": lambda step: _inserted(step, [step.attribute("axis", -1)]),
    "QLinearMatMul": partial(_matmul, second=3),
    "Split": partial(_along, default=0),
    "Squeeze": lambda step: _without(step, step.numbers("axes", 1), kept=False),
    "Transpose": _transpose,
    "Trilu": lambda step: step.rows_at(_others(step, [-1, -2])),
    "Unsqueeze": lambda step: _inserted(step, step.numbers("axes", 1) or ()),
}
_CLASSICAL: dict[str, Rule] = {
    **_each("Binarizer CategoryMapper LabelEncoder", _same_shape),
    **_each("Imputer Normalizer Scaler", _features),
    **_each(
        "LinearClassifier SVMClassifier TreeEnsembleClassifier",
        partial(_table, ranks=(1, 2)),
    ),
    **_each(
        "LinearRegressor SVMRegressor TreeEnsemble TreeEnsembleRegressor",
        partial(_table, ranks=(2,)),
    ),
    "ArrayFeatureExtractor": _extract_features,
    "OneHotEncoder": lambda step: _inserted(step, [-1]),
}
_MICROSOFT: dict[str, Rule] = {
    **_each("Gelu QuickGelu", _same_shape),
    **_each("BiasGelu FastGelu MatMulNBits", _last_axis),
    **_each("DequantizeLinear QuantizeLinear", _quantize),
    **_each("SkipLayerNormalization SkipSimplifiedLayerNormalization", _fused_skip),
    "Attention": _fused_attention,
    "EmbedLayerNormalization": _fused_embedding,
}
RULES = {"": _STANDARD, "ai.onnx.ml": _CLASSICAL, "com.microsoft": _MICROSOFT}
