"""Letting a decoder's graph skip the logits of all but a prompt's last position."""

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from tensorserve.models.onnx.graph import names_read

FIRST_POSITION = "tensorserve.first_position"
"""An added input: where the logits begin. Left out it is 0, and the graph is as it was."""
_UNCUT, _CUT = "tensorserve.uncut", "tensorserve.cut"
_POSITIONWISE = {"Add", "Cast", "Div", "Identity", "Mul", "Sub", "Tanh"}


def add_first_position(model: ModelProto) -> bool:
    """Cut before the product with the vocabulary where there is a plain one, else after it."""
    graph = model.graph
    opset = max((each.version for each in model.opset_import if not each.domain), default=0)
    logits = next((each for each in graph.output if each.name == "logits"), None)
    if not logits or len(logits.type.tensor_type.shape.dim) != 3:
        return False
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output}
    if model.ir_version < 4 or opset < 11 or "logits" not in makers:
        return False
    head = _head(graph, makers)
    if not head and any("logits" in names_read(node) for node in graph.node):
        return False
    bounds = {FIRST_POSITION: 0, "tensorserve.end": 2**31 - 1, "tensorserve.axis": 1}
    if head:
        product = head[-1]
        cut = helper.make_node("Slice", [product.input[0], *bounds], [_CUT])
        product.input[0] = _CUT
        graph.node.insert(makers[product.output[0]], cut)
    else:
        outputs = graph.node[makers["logits"]].output
        outputs[list(outputs).index("logits")] = _UNCUT
        graph.node.append(helper.make_node("Slice", [_UNCUT, *bounds], ["logits"]))
    for name, bound in bounds.items():
        graph.initializer.append(numpy_helper.from_array(np.array([bound], np.int64), name))
    graph.input.append(helper.make_tensor_value_info(FIRST_POSITION, TensorProto.INT64, [1]))
    # ONNX Runtime would take sizes of one name to be equal.
    logits.type.tensor_type.shape.dim[1].dim_param = "tensorserve.positions"
    shortened = {"logits", *(node.output[0] for node in head)}
    for index in reversed(range(len(graph.value_info))):
        if graph.value_info[index].name in shortened:
            del graph.value_info[index]
    return True


def cuts_early(graph: GraphProto) -> bool:
    return any(_CUT in node.output for node in graph.node)


def _head(graph: GraphProto, makers: dict[str, int]) -> list[NodeProto]:
    """The nodes from the logits back to that product, if nothing else reads them."""
    varying = {each.name for each in graph.input} - {each.name for each in graph.initializer}
    reads = [names_read(node) for node in graph.node]
    for node, read in zip(graph.node, reads, strict=True):
        if not varying.isdisjoint(read):
            varying.update(node.output)
    outputs = [{each.name} for each in graph.output]
    head, name = [], "logits"
    while name in makers and sum(name in read for read in reads + outputs) == 1:
        head.append(node := graph.node[makers[name]])
        sources = [each for each in node.input if each in varying]
        if node.op_type in ("MatMul", "MatMulNBits") and sources == node.input[:1]:
            return head
        if node.op_type not in _POSITIONWISE or len(sources) != 1:
            break
        [name] = sources
    return []
