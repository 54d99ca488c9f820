"""Admission, lanes and models' queues, with no transport."""

import asyncio
import inspect
import threading
from contextvars import copy_context

import numpy as np
import pytest
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from tensorserve.dataplane.admission import Admission
from tensorserve.dataplane.codec import Call, Codec
from tensorserve.dataplane.inference import Inference
from tensorserve.dataplane.lanes import LONG_WORK
from tensorserve.dataplane.model_queue import ModelQueue
from tensorserve.dataplane.plane import DataPlane
from tensorserve.dataplane.ticket import Ticket
from tensorserve.errors import BusyError, DeadlineError, DisconnectedError, SlowTransferError
from tensorserve.kernels.budget import claim_memory
from tensorserve.kernels.cancellation import check_cancelled
from tensorserve.kernels.errors import DeviceMemoryError, LimitError
from tensorserve.kernels.operation import BRIEF_WORK, Batchable, Cost, Job, Operation, Stream
from tensorserve.kernels.parameters import Parameters
from tensorserve.kernels.runtime import get_runtime
from tensorserve.models.repository.served import ServedModel
from tensorserve.settings import Settings

GUESS = Cost(1, 0, guessed=True)


def synchronous(test):
    def run(**arguments):
        asyncio.run(asyncio.wait_for(test(**arguments), 30))

    run.__signature__ = inspect.signature(test)
    return run


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


class Gate:
    """Work that lasts until it is opened or cancelled."""

    def __init__(self):
        self.opened, self.entered = threading.Event(), 0

    def __call__(self):
        self.entered += 1
        while not self.opened.wait(0.002):
            check_cancelled()
        return {}


class Direct(Codec):
    reading_work = 0

    def __init__(self, operation):
        self._operation = operation

    def read(self):
        return Call(self._operation, {}, {})

    def expect(self, result_bytes):
        return 0

    def write(self, job, results):
        return results

    def write_stream(self, job, length, pieces):
        return pieces


def model_of(job, name="m", planner=None, **options):
    planner = planner or (lambda *_: job)
    operation = Operation(name, "", Parameters, (), (), planner=planner, **options)
    return ServedModel(name, "1", "test", {name: operation})


def plane_with(**settings):
    return DataPlane(Settings(threads=2, **settings), get_runtime())


async def infer(plane, model, timeout=60):
    with Inference(plane, "id", model.name) as inference:
        inference.model = model
        inference.shorten_deadline(timeout)
        reply = await inference.answer(Direct(model.default_operation))
        return reply if isinstance(reply, dict) else [piece async for piece in reply]


def test_memory_that_could_never_fit_is_a_limit_and_memory_in_use_is_busy():
    memory = Admission(Settings(max_bytes_in_flight=100)).memory
    assert memory.take(0, 60) == 60
    with pytest.raises(BusyError):
        memory.take(0, 60)
    with pytest.raises(LimitError, match="MAX_BYTES_IN_FLIGHT"):
        memory.take(60, 60)
    assert memory.used == 60


def test_a_full_server_takes_a_stalled_transfers_place_and_a_finished_reply_holds_none():
    admission = Admission(Settings(max_requests=2))
    stalled, replying = admission.admit(), admission.admit()
    with pytest.raises(BusyError, match="MAX_REQUESTS"):
        admission.admit()
    admission.vacate(replying)
    admission.admit()
    stalled.lags_since = -9
    admission.admit()
    assert (type(stalled.stop_reason), replying.stop_reason) == (SlowTransferError, None)


@synchronous
async def test_a_slow_model_holds_up_neither_short_work_nor_another_model():
    plane, gate = plane_with(max_requests=8), Gate()
    slow = model_of(Job(GUESS, gate), "slow")
    waiting = [asyncio.create_task(infer(plane, slow)) for _ in range(8)]
    await until(lambda: gate.entered == 2)
    with pytest.raises(BusyError):
        await infer(plane, slow)
    for cost in (GUESS, Cost(2 * BRIEF_WORK, 0)):
        assert await infer(plane, model_of(Job(cost, lambda: {"y": np.ones(1)}))) == {"y": 1}
    gate.opened.set()
    outcomes = await asyncio.gather(*waiting, return_exceptions=True)
    assert [type(each) for each in outcomes] == [dict] * 7 + [BusyError]
    assert (plane.admission.tickets, plane.admission.memory.used) == (set(), 0)


@synchronous
async def test_reading_and_writing_wait_behind_no_longer_job(monkeypatch):
    plane, gate = plane_with(), Gate()
    busy = [model_of(Job(Cost(work, 0), gate)) for work in (LONG_WORK / 2, LONG_WORK)]
    waiting = [asyncio.create_task(infer(plane, each)) for each in busy * 2]
    await until(lambda: gate.entered == 4)
    monkeypatch.setattr(Direct, "reading_work", LONG_WORK)
    monkeypatch.setattr(Direct, "expect", lambda *_: LONG_WORK)
    try:
        assert await infer(plane, model_of(Job(GUESS, dict)), timeout=10) == {}
    finally:
        gate.opened.set()
        await asyncio.gather(*waiting)


@synchronous
async def test_long_work_has_its_own_threads_and_places():
    plane, gate = plane_with(max_long_requests=3), Gate()
    long = model_of(Job(Cost(LONG_WORK, 0), gate))
    waiting = [asyncio.create_task(infer(plane, long)) for _ in range(3)]
    await until(lambda: gate.entered == 2)
    with pytest.raises(BusyError, match="MAX_LONG_REQUESTS"):
        await infer(plane, long)
    for work in (2 * BRIEF_WORK, LONG_WORK / 2):
        assert await infer(plane, model_of(Job(Cost(work, 0), dict))) == {}
    for task in waiting:
        task.cancel()
    await asyncio.wait(waiting)
    assert gate.entered <= 3 and not plane.admission.tickets
    assert plane.figures_of(long).reasons == {"busy": 1, "disconnected": 3}


@pytest.mark.parametrize(("work", "on_loop"), [(0, True), (BRIEF_WORK, False)])
@synchronous
async def test_planning_leaves_the_event_loop_when_it_is_costly(work, on_loop):
    threads = []

    def planner(*_):
        threads.append(threading.current_thread())
        return Job(Cost(1, 0), dict)

    await infer(plane_with(), model_of(None, planner=planner, planning_work=lambda _: work))
    assert (threads == [threading.main_thread()]) == on_loop


@pytest.mark.parametrize("cost", [GUESS, Cost(LONG_WORK, 0)])
@synchronous
async def test_a_deadline_stops_running_work(cost):
    with pytest.raises(DeadlineError):
        await infer(plane_with(), model_of(Job(cost, Gate())), timeout=0.02)


@synchronous
async def test_a_guess_never_refuses_but_what_work_really_needs_does():
    plane = plane_with(max_bytes_in_flight=1000)
    assert await infer(plane, model_of(Job(Cost(1e99, 10**15, guessed=True), dict))) == {}
    for run in (lambda: claim_memory(2000), lambda: {"y": np.ones(2000)}):
        with pytest.raises(LimitError, match="MAX_BYTES_IN_FLIGHT"):
            await infer(plane, model_of(Job(GUESS, run)))
    assert plane.admission.memory.used == 0


@synchronous
async def test_a_devices_memory_is_counted_and_running_out_is_busy_only_in_company():
    plane, gate = plane_with(), Gate()
    plane.admission.device_memory.limit = 100

    def exhaust():
        raise DeviceMemoryError("full")

    with pytest.raises(DeviceMemoryError):
        await infer(plane, model_of(Job(GUESS, exhaust)))
    first = asyncio.create_task(infer(plane, model_of(Job(Cost(LONG_WORK, 0, 0, 70), gate))))
    await until(lambda: gate.entered)
    for job in (Job(Cost(1, 0, 0, 70), dict), Job(GUESS, exhaust)):
        with pytest.raises(BusyError, match="device"):
            await infer(plane, model_of(job))
    gate.opened.set()
    await first
    assert plane.admission.device_memory.used == 0


@synchronous
async def test_a_stream_carries_any_results():
    pieces = [{"token": np.array([n])} for n in range(3)]
    job = Job(Cost(1, 0), dict, stream=lambda: Stream(piece for piece in pieces))
    assert await infer(plane_with(), model_of(job)) == pieces


def self_scheduled(gate, streams):
    """Sends a piece, and ends when the gate opens or the request is cancelled."""

    def work(listener):
        listener.piece({"n": 1})
        try:
            listener.done(gate() | {"y": np.ones(1)})
        except Exception as error:
            listener.done(error)

    def enqueue(listener):
        threading.Thread(target=copy_context().run, args=(work, listener)).start()

    return model_of(Job(GUESS, dict, stream=dict if streams else None, enqueue=enqueue))


@pytest.mark.parametrize(("streams", "expected"), [(False, {"y": 1}), (True, [{"n": 1}])])
@synchronous
async def test_a_model_may_schedule_its_own_work(streams, expected):
    plane, gate = plane_with(), Gate()
    with pytest.raises(DeadlineError):
        await infer(plane, self_scheduled(gate, streams), timeout=0.05)
    gate.opened.set()
    assert await infer(plane, self_scheduled(gate, streams)) == expected
    assert not plane.admission.tickets


class Queue:
    """A model's queue, whose first run lasts until it is let go."""

    def __init__(self, config=""):
        self.queue = ModelQueue(text_format.Parse(config, ModelConfig()), 2, lambda *_: None)
        self.gate, self.runs = Gate(), []

    def together(self, requests):
        self.runs.append([each["name"] for each in requests])
        self.gate()
        if "bad" in self.runs[-1]:
            raise KeyError
        return requests

    def ask(self, name, key=0, rows=1, priority=0, ticket=None, length=0):
        share = Batchable(key, {"name": name}, rows, 4, self.together, length)
        job = Job(GUESS, lambda: self.together([share.tensors])[0], batchable=share)
        return asyncio.create_task(self.queue.run(job, ticket or Ticket("m"), rows, priority))

    async def finish(self, tasks):
        await until(lambda: self.runs)
        self.gate.opened.set()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        return [type(o) if isinstance(o, Exception) else o.results["name"] for o in outcomes]


@synchronous
async def test_requests_that_meet_share_a_run_and_only_a_faulty_one_fails():
    queue = Queue()
    tasks = [queue.ask("a"), queue.ask("b"), queue.ask("other", key=1), queue.ask("big", rows=4)]
    tasks += [queue.ask("bad"), queue.ask("c")]
    assert await queue.finish(tasks) == ["a", "b", "other", "big", KeyError, "c"]
    assert queue.runs == [["a"], ["b", "bad", "c"], ["b"], ["bad"], ["c"], ["other"], ["big"]]


@synchronous
async def test_the_oldest_request_takes_those_that_need_little_padding():
    queue = Queue()
    await queue.finish([queue.ask(n, length=n) for n in (5, 60, 9, 30, 62, 8, 57, 33)])
    assert queue.runs == [[5], [60, 62, 57], [9, 8], [30, 33]]


@synchronous
async def test_priorities_order_the_queue_and_each_level_has_its_size():
    queue = Queue(
        """dynamic_batching { priority_levels: 3 default_priority_level: 2
           priority_queue_policy { key: 3 value { max_queue_size: 1 } } }"""
    )
    asked = [("first", 0), ("low", 3), ("refused", 3), ("usual", 0), ("beyond", 9), ("high", 1)]
    tasks = [queue.ask(name, rows=4, priority=priority) for name, priority in asked]
    assert (await queue.finish(tasks))[2] is BusyError
    assert queue.runs == [["first"], ["high"], ["usual"], ["beyond"], ["low"]]


@pytest.mark.parametrize(("action", "outcome"), [("REJECT", DeadlineError), ("DELAY", "late")])
@synchronous
async def test_a_request_that_has_queued_too_long_is_refused_or_put_last(action, outcome):
    queue = Queue(
        f"""dynamic_batching {{ priority_levels: 2 default_priority_level: 2
            priority_queue_policy {{ key: 1 value {{
                default_timeout_microseconds: 1000 timeout_action: {action} }} }} }}"""
    )
    tasks = [queue.ask("first"), queue.ask("late", rows=4, priority=1), queue.ask("next")]
    await asyncio.sleep(0.02)
    assert await queue.finish(tasks) == ["first", outcome, "next"]
    assert queue.runs[1] == ["next"]


@pytest.mark.parametrize(
    ("policy", "count", "runs"),
    [
        ("max_queue_delay_microseconds: 100000", 3, [3]),
        ("max_queue_delay_microseconds: 99000000", 4, [4]),
        ("max_queue_delay_microseconds: 99000000 preferred_batch_size: 2", 2, [2]),
    ],
)
@synchronous
async def test_a_delay_gathers_requests_until_it_passes_or_the_batch_will_do(policy, count, runs):
    queue = Queue(f"dynamic_batching {{ {policy} }}")
    await queue.finish([queue.ask(name) for name in range(count)])
    assert list(map(len, queue.runs)) == runs


@synchronous
async def test_instances_run_side_by_side():
    queue = Queue("instance_group { count: 2 } instance_group { count: 1 }")
    tasks = [queue.ask(name, rows=4) for name in range(4)]
    await until(lambda: len(queue.runs) == 3)
    await asyncio.sleep(0.02)
    assert len(queue.runs) == 3
    assert await queue.finish(tasks) == [0, 1, 2, 3]


@synchronous
async def test_a_shared_run_goes_on_while_any_member_wants_it():
    queue = Queue("dynamic_batching { max_queue_delay_microseconds: 99000000 }")
    leaving = Ticket("m")
    tasks = [queue.ask("leaves", rows=2, ticket=leaving), queue.ask("stays", rows=2)]
    await until(lambda: queue.runs)
    leaving.stop(DisconnectedError("gone"))
    await asyncio.sleep(0.02)
    assert not tasks[0].done()
    assert await queue.finish(tasks) == [DisconnectedError, "stays"]
