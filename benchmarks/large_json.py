"""Time and memory of JSON near the limit on its size, from the ordinary to the awkward."""

import json
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil

from benchmarks.timing import table
from tests.makers import write_onnx
from tests.processes import Server, peak_megabytes, running_server, wait_until

Request = tuple[str, bytes]
Cases = dict[str, Callable[[], Request]]

BODY_BYTES = 30_000_000
_TINY_BYTES = 10_000
"""After a request this small, the server gives its free memory back to the system."""
_ACCOUNT = re.compile(r"^reserved (\S+) used (\S+)$", re.MULTILINE)


def listed(item: bytes, count: int, last: bytes = b"") -> bytes:
    return b"[" + (item + b",") * (count - 1) + (last or item) + b"]"


def count_of(item: bytes) -> int:
    return BODY_BYTES // (len(item) + 1)


def v1(equation: str, *operands: bytes) -> Request:
    return "/v1/einsum", b'{"equation":"%b","operands":[%b]}' % (
        equation.encode(),
        b",".join(operands),
    )


def v2(model: str, datatype: str, shape: list[int], *data: bytes, **parameters: object) -> Request:
    entry = b'{"name":"%b","datatype":"%b","shape":%b,"data":%b}'
    inputs = [
        entry % (name, datatype.encode(), str(shape).encode(), each)
        for name, each in zip([b"x", b"y"], data, strict=False)
    ]
    body = b'{"inputs":[%b],"parameters":%b}' % (b",".join(inputs), json.dumps(parameters).encode())
    return f"/v2/models/{model}/infer", body


def with_members(request: Request, members: bytes, on_v2: bool) -> Request:
    """More parameters."""
    path, body = request
    end = -2 if on_v2 else -1
    return path, body[:end] + b"," + members + body[end:]


def reading(on_v2: bool) -> Cases:
    """Bodies of one size. Those that can be read are summed."""

    def summed(data: bytes, shape: list[int], datatype: str = "FP32") -> Request:
        equation = "ijk"[: len(shape)] + "->"
        if on_v2:
            return v2("einsum", datatype, shape, data, equation=equation)
        return v1(equation, data)

    def filled(item: bytes, last: bytes = b"", row: tuple[int, ...] = (), datatype: str = "FP32"):
        count = count_of(item)
        return lambda: summed(listed(item, count, last), [count, *row], datatype)

    def beside(members: Callable[[], bytes]) -> Callable[[], Request]:
        return lambda: with_members(summed(b"[1]", [1]), members(), on_v2)

    def strings(item: bytes) -> Request:
        data = listed(item, count_of(item))
        if on_v2:
            return v2("count", "BYTES", [count_of(item)], data)
        return "/v1/models/count/infer", b'{"x":%b}' % data

    return {
        "Finite: ones": filled(b"1"),
        "Floats of 17 digits": filled(b"0.12345678901234568"),
        "2^24 + 1 ones": lambda: summed(listed(b"1", 2**24 + 1), [2**24 + 1], "INT32"),
        "Ones, then one 0.5": filled(b"1", b"0.5"),
        "Bare NaN": filled(b"NaN"),
        "Quoted NaN": filled(b'"NaN"'),
        "All that is not finite, among ones": lambda: summed(
            listed(item := b'1,NaN,"Infinity",-Infinity', count_of(item)), [4 * count_of(item)]
        ),
        "Booleans": filled(b"true", b"false", datatype="BOOL"),
        "Integers of 64 bits": filled(b"1", str(2**63).encode(), datatype="UINT64"),
        "Integers of 21 digits, as floats": filled(b"1" * 21, b"0.5"),
        "One integer of 30 million digits": lambda: summed(b"[%b]" % (b"1" * BODY_BYTES), [1]),
        "Rows of one, with one NaN": filled(b"[1]", b"[NaN]", (1,)),
        "Empty rows": filled(b"[]", row=(0,)),
        "Ragged at the end": filled(b"[1]", b"[1,1]", (1,)),
        "Ragged throughout": filled(b"[1],[1,1]", row=(1,)),
        "Ones, then null": filled(b"1", b"null"),
        "Objects": filled(b"{}"),
        "Strings for numbers": filled(b'"a"'),
        "Strings of two letters": lambda: strings(b'"ab"'),
        "Strings with escapes": lambda: strings(rb'"say \"[\u00e9]\", twice"'),
        "Two million parameters": beside(
            lambda: b",".join(b'"p%d":1' % n for n in range(2_000_000))
        ),
        "A long list as a parameter": beside(lambda: b'"p":' + listed(b"1", count_of(b"1"))),
        "A long string as a parameter": beside(lambda: b'"p":"%b"' % (b"a" * BODY_BYTES)),
    }


def writing(on_v2: bool) -> Cases:
    """Results of 9 million elements, from small requests."""

    def outer(item: bytes, equation: str = "i,j->ij") -> Callable[[], Request]:
        ones, other = listed(b"1.5", 3000), listed(item, 3000)
        if on_v2:
            return lambda: v2("einsum", "FP32", [3000], ones, other, equation=equation)
        column = b'{"dtype":"float32","shape":[3000,1],"data":%b}' % other
        other = column if "k" in equation else b'{"dtype":"float32","data":%b}' % other
        return lambda: v1(equation, b'{"dtype":"float32","data":%b}' % ones, other)

    cases = {"Finite: 3000 x 3000": outer(b"1.5"), "NaN": outer(b"NaN")}
    if not on_v2:
        cases["Rows of one"] = outer(b"1.5", "i,jk->ijk")
        cases["Rows of one NaN, over the limit"] = outer(b"NaN", "i,jk->ijk")
        cases["20 million empty rows"] = lambda: v1("ij", b'{"shape":[20000000,0],"data":[]}')
    return cases


class Account(NamedTuple):
    response: httpx.Response
    seconds: float
    reserved_megabytes: float
    used_megabytes: float


def measure(server: Server, request: Request) -> Account:
    for path, body in (v1("i->", b"[1]"), request):
        before, start = len(_ACCOUNT.findall(server.log)), time.perf_counter()
        response = server.post(path, content=body)
        seconds = time.perf_counter() - start
        [(reserved, used)] = wait_until(lambda n=before: _ACCOUNT.findall(server.log)[n:])
    return Account(response, seconds, float(reserved), float(used))


@contextmanager
def accounting_server() -> Iterator[Server]:
    command = [sys.executable, "-m", "benchmarks.large_json"]
    with tempfile.TemporaryDirectory() as folder:
        write_onnx(Path(folder, "count"), "g (string[N] x) => (int64[1] n) { n = Shape(x) }")
        with running_server(command=command, model_repository=folder) as server:
            yield server


def rows(server: Server, label: str, cases: Cases) -> Iterator[list]:
    finite = None
    for name, make in cases.items():
        response, seconds, reserved, used = measure(server, make())
        finite = finite or seconds
        yield [label, name, response.status_code, seconds, seconds / finite, reserved, used]


def run() -> str:
    with accounting_server() as server:
        lines = [
            row
            for cases in (reading, writing)
            for on_v2 in (False, True)
            for row in rows(server, f"/v{1 + on_v2} {cases.__name__}", cases(on_v2))
        ]
    header = ["", "Case", "Status", "Seconds", "Over finite", "Reserved (MB)", "Peak growth (MB)"]
    method = (
        f"Bodies of {BODY_BYTES // 10**6} MB are read and summed, and results of 9 million "
        "elements are written. Each time is of one request, at the client, and is set against "
        "the first row of its group. Memory is what the request reserved, and the growth of the "
        "server's resident memory."
    )
    return f"{method}\n\n{table(header, lines)}"


def serve_with_accounts() -> None:
    """The server, printing after each request what it reserved and what it used."""
    from tensorserve.cli import app
    from tensorserve.dataplane.admission import Admission
    from tensorserve.dataplane.ticket import Ticket
    from tensorserve.kernels.runtime import get_runtime

    admit, release, resident = Admission.admit, Admission.release, 0.0

    def admit_afresh(admission: Admission, model: str = "") -> Ticket:
        nonlocal resident
        Path("/proc/self/clear_refs").write_text("5")
        resident = psutil.Process().memory_info().rss / 1e6
        return admit(admission, model)

    def release_and_print(admission: Admission, ticket: Ticket) -> None:
        release(admission, ticket)
        used = peak_megabytes() - resident
        if ticket.reserved_bytes < _TINY_BYTES:
            get_runtime().trim()
        print(f"reserved {ticket.reserved_bytes / 1e6} used {used}", flush=True)

    Admission.admit, Admission.release = admit_afresh, release_and_print
    app()


if __name__ == "__main__":
    serve_with_accounts()
