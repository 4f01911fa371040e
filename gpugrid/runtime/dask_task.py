"""What the scheduler runs on a worker for each of our tasks."""

import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import replace
from typing import Any

from distributed import Worker, get_worker
from distributed.utils import thread_state

from gpugrid.data.frames import dumps, loads
from gpugrid.data.transfer.attempt import Attempt
from gpugrid.data.transfer.client import TransferFailed
from gpugrid.data.transfer.plain_dask import PlainAttempt
from gpugrid.data.transfer.worker import EXTENSION, WorkerData
from gpugrid.errors import JobError
from gpugrid.pipeline.cuda import best_backend
from gpugrid.pipeline.engine import EngineOptions
from gpugrid.protocol.messages import KEY
from gpugrid.protocol.transfer import TaskReference
from gpugrid.runtime.context import Call, Outcome
from gpugrid.runtime.worker import Runtime

_lock = threading.Lock()


def run_task(task: TaskReference | Call) -> Outcome:
    """For a reference, the outcome's value is the receipt that `Shipment.result` takes."""
    worker = get_worker()
    runtime, name, state = (
        _runtime(worker),
        str(worker.name),
        worker.state.tasks.get(thread_state.key),
    )

    def cancelled() -> bool:
        return state is not None and state.state == "cancelled"

    if not isinstance(task, TaskReference):
        return runtime.perform(task, name, cancelled)
    try:
        with _attempt(worker, task, cancelled) as attempt:

            def send(message: object) -> Any:
                return loads(attempt.send(dumps(message)))

            outcome = runtime.perform(_load_call(attempt), name, cancelled, send, attempt.fetch)
            return replace(outcome, value=attempt.deliver(dumps(outcome.value)))
    except TransferFailed as error:
        return Outcome(error=error.with_traceback(None), worker=name)
    except CancelledError:
        return Outcome(error=JobError("the job was cancelled"), worker=name)


def _runtime(worker: Worker) -> Runtime:
    with _lock:
        if KEY not in worker.extensions:  # a stock Dask worker, reached through Grid(dask_client)
            worker.extensions[KEY] = Runtime(EngineOptions(best_backend()))
            if worker.nanny:
                worker.extensions[KEY].on_fault = lambda fault: os._exit(1)
        runtime: Runtime = worker.extensions[KEY]
        return runtime


def _attempt(
    worker: Worker, task: TaskReference, cancelled: Callable[[], bool]
) -> contextlib.AbstractContextManager[Attempt]:
    if not task.has_wires:
        return contextlib.nullcontext(PlainAttempt(worker, task, cancelled))
    data: WorkerData = worker.extensions[EXTENSION]
    return data.attempt(task, cancelled)


def _load_call(attempt: Attempt) -> Call:
    frames = attempt.call()
    try:
        call: Call = loads(frames)
    except Exception as error:
        error.add_note("A worker could not load this task; install the same packages there.")
        raise
    return call
