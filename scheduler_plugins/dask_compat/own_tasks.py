"""Tasks that the scheduler gives itself, with no client: it gathers and unpickles nothing."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from dask.task_spec import DataNode, Task
from distributed import Scheduler

from gpugrid.protocol.messages import KEY
from gpugrid.scheduler_plugins.dask_compat.patches import STIMULUS

CLIENT = f"{KEY}-head"


class OwnTask(NamedTuple):
    """A call for a worker to make."""

    key: str
    function: Callable[..., None]
    arguments: tuple[object, ...]
    annotation: dict[str, Any]


def submit(scheduler: Scheduler, tasks: list[OwnTask]) -> None:
    graph = {
        task.key: Task(task.key, task.function, *(DataNode(None, x) for x in task.arguments))
        for task in tasks
    }
    scheduler._create_taskstate_from_graph(
        start=time.time(),
        dsk=graph,  # type: ignore[arg-type]
        keys=set(graph),
        ordered={key: place for place, key in enumerate(graph)},
        client=CLIENT,
        annotations_by_type={KEY: {task.key: task.annotation for task in tasks}},
        global_annotations=None,
        stimulus_id=STIMULUS,
        submitting_task=None,
        span_metadata={"collections": []},
    )


def release(scheduler: Scheduler, keys: list[str]) -> None:
    """Forget these tasks, and cancel those that run."""
    scheduler.client_releases_keys(keys, CLIENT, STIMULUS)


def error_text(scheduler: Scheduler, key: str) -> str:
    """The `repr` of a failed task's exception, as its worker made it."""
    return scheduler.tasks[key].exception_text or "it failed"


def exist(scheduler: Scheduler) -> bool:
    return CLIENT in scheduler.clients and bool(scheduler.clients[CLIENT].wants_what)
