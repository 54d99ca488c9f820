"""The real onnxruntime-gpu wheel on stand-in CUDA libraries. It needs gcc, nm and uv.

Kernels do nothing, so values mean nothing. Placement, allocations, copies, launches and the
provider's errors are real. There is no cuDNN.
"""

import contextlib
import ctypes
import re
import subprocess
import sys
from functools import cache
from importlib.metadata import version
from pathlib import Path

from tests.processes import ROOT

SOURCE = Path(__file__).with_name("runtime.c")
RUNTIME, DRIVER = "libcudart.so.13", "libcuda.so.1"
LIBRARIES = RUNTIME, "libcublas.so.13", "libcublasLt.so.13", "libcurand.so.10", DRIVER
COUNTERS = [
    *("launches", "device_copies", "syncs", "bad_grids"),
    *("uploads", "downloads", "bytes_up", "bytes_down", "bytes_held"),
]


@cache
def environment():
    """The variables under which this Python runs on the stand-in."""
    release = version("onnxruntime")
    folder = ROOT / ".peers" / f"cuda-stand-in-{release}-{sys.implementation.cache_tag}"
    for target, *packages in (
        ("site", f"onnxruntime-gpu=={release}"),
        ("headers", "nvidia-cuda-runtime>=13,<14", "nvidia-cuda-crt>=13,<14"),
    ):
        install = ["uv", "pip", "install", "-q", "--no-deps", "--python", sys.executable]
        subprocess.run([*install, "--target", folder / target, *packages], check=True)
    _build(folder)
    return {"PYTHONPATH": str(folder / "site"), "LD_LIBRARY_PATH": str(folder / "lib")}


def _build(folder):
    provider = folder / "site/onnxruntime/capi/libonnxruntime_providers_cuda.so"
    needed = {library: [] for library in LIBRARIES}
    for line in subprocess.check_output(["nm", "-D", "-u", provider], text=True).splitlines():
        name, _, library = line.split()[-1].partition("@")
        if library in needed or re.match("cu[A-Z]", name):
            needed[library if library in needed else DRIVER].append(name)
    (out := folder / "lib").mkdir(exist_ok=True)
    defined = set(re.findall(r"(\w+)\(", SOURCE.read_text()))
    for library, names in needed.items():
        rest = [_definition(name) for name in names if name not in defined]
        (out / "rest.c").write_text(
            "\n".join(["#include <stdlib.h>\nextern long launches;", *rest])
        )
        (out / "versions").write_text(f"{library} {{ global: *; }};")
        own = [SOURCE, f"-I{folder}/headers/nvidia/cu13/include"]
        flags = [
            "-w",
            "-O1",
            "-shared",
            "-fPIC",
            f"-Wl,-soname,{library},--version-script=versions",
        ]
        extra = own if library == RUNTIME else ["-L.", f"-l:{RUNTIME}"]
        subprocess.run(["gcc", *flags, "rest.c", *extra, "-o", library], cwd=out, check=True)


def _definition(name):
    if name in ("cublasCreate_v2", "cublasLtCreate"):
        return f"int {name}(void **handle) {{ *handle = malloc(8); return 0; }}"
    if name == "cublasGetMathMode":
        return f"int {name}(void *handle, int *mode) {{ *mode = 0; return 0; }}"
    if name == "cuMemGetInfo_v2":
        return (
            f"int {name}(size_t *unused, size_t *all) {{ *unused = *all = 80L << 30; return 0; }}"
        )
    launches = re.search("[gG]emm|geam|copy_v2|LtMatmul$", name)
    return f"int {name}() {{ {'launches++;' if launches else ''} return 0; }}"


def variable(name):
    """One of runtime.c's, in a process that runs on it."""
    return ctypes.c_long.in_dll(ctypes.CDLL(RUNTIME), name)


@contextlib.contextmanager
def counted():
    """Yields a dict that, after the block, holds each counter's change and the `peak` growth."""
    before, change = {name: variable(name).value for name in COUNTERS}, {}
    variable("peak_bytes").value = before["bytes_held"]
    yield change
    change.update({name: variable(name).value - start for name, start in before.items()})
    change["peak"] = variable("peak_bytes").value - before["bytes_held"]
