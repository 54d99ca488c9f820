"""WaveFlow's synthesis in OpenVINO and `torch.compile`, compiled for one length of audio.

Both get the weights as constants and every shape in advance. To keep compiling short, they compile
one flow and run it in the place of each, so the model's flows must all be alike.
"""

from collections.abc import Callable
from functools import partial

import openvino
import torch
from torch import Tensor, nn

from tools.waveflow_torch import Flow, invert_flow

Undo = Callable[[Flow, Tensor, list[Tensor]], Tensor]
"""Stands in for `invert_flow`."""


class _Unrolled(nn.Module):
    def __init__(self, flow: Flow) -> None:
        super().__init__()
        self.flow = flow

    def forward(self, x: Tensor, *conditions: Tensor) -> Tensor:
        return invert_flow(self.flow, x, [None, *conditions])


def with_openvino(flow: Flow, condition: Tensor, threads: int) -> dict[str, Undo]:
    """By precision: f32, and OpenVINO's default where that is another."""
    _, bands, rows, columns = condition.shape
    shapes = [[1, 1, rows, columns], *[[1, bands, 1, columns]] * (rows - 1)]
    # Tracing runs the flow, so it is given few columns.
    example = tuple(torch.zeros(*shape[:3], 8) for shape in shapes)
    traced = torch.jit.trace(_Unrolled(flow), example, check_trace=False)
    graph = openvino.convert_model(traced, example_input=example, input=shapes)
    core = openvino.Core()

    def compiled(precision: str) -> Undo:
        settings = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": threads}
        request = core.compile_model(graph, "CPU", settings).create_infer_request()

        def undo(flow: Flow, x: Tensor, conditions: list[Tensor]) -> Tensor:
            arrays = [each.contiguous().numpy() for each in (x, *conditions[1:])]
            return torch.from_numpy(request.infer(arrays, share_inputs=True)[0])

        return undo

    default = core.get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
    return {precision: compiled(precision) for precision in dict.fromkeys(["f32", default])}


def with_torch_compile(flow: Flow) -> Undo:
    """Compiles the layers of one row. All rows unrolled would be 15 times as much to compile."""
    channels_last = partial(Tensor.contiguous, memory_format=torch.channels_last)

    def step(row: Tensor, condition: Tensor, caches: list[Tensor]) -> list[Tensor]:
        caches = list(caches)
        outputs = flow(row, condition, caches)
        return [*outputs, *(x.contiguous(memory_format=torch.channels_last) for x in caches)]

    torch.compiler.reset()
    compiled = torch.compile(step, dynamic=False, fullgraph=True)

    def run_row(row: Tensor, condition: Tensor, caches: list) -> list[Tensor]:
        # Every row must come with the same types and strides, or it is compiled again.
        if caches[0] is None:
            caches[:] = [
                channels_last(torch.zeros(1, layer.conv.in_channels, layer.history, row.shape[3]))
                for layer in flow.resnet
            ]
        row = row.clone(memory_format=torch.contiguous_format)
        log_scale, shift, *caches[:] = compiled(row, condition, caches)
        return [log_scale, shift]

    def undo(_: Flow, x: Tensor, conditions: list[Tensor]) -> Tensor:
        with torch._inductor.config.patch(freezing=True):
            return invert_flow(run_row, x, conditions)

    return undo
