"""What evictions cost a job, in simulated time."""

from gpugrid.scheduler_plugins.state import PoolState
from tests.scheduler_plugins.test_dispatch import new_tasks, new_worker


def evict(pool, task, start, end, saved_at=None):
    pool.dispatcher.add_worker(worker := new_worker("desk"))
    pool.ready(task, start)
    assert pool.dispatcher.dispatch(start) == [task]
    if saved_at:
        pool.saved(task.key, saved_at)
    pool.dispatcher.remove_worker(worker)
    pool.lost(task, end)
    return pool.jobs["job"]


def new_pool():
    pool, (task,) = PoolState(lambda pin: (pin, False), 3), new_tasks(1, kind="run")
    pool.tasks[task.key] = task
    return pool, task


def test_a_task_that_keeps_losing_its_work_gets_a_hint():
    pool, task = new_pool()
    assert not evict(pool, task, 0, 10).hint
    assert not evict(pool, task, 20, 35).hint
    job = evict(pool, task, 40, 45)
    assert (job.evictions, job.lost_s) == (3, 30)
    assert all(part in job.hint for part in ("3 evictions", "15 s", "--checkpoint"))


def test_only_the_work_since_a_checkpoint_is_lost():
    pool, task = new_pool()
    for start in (0, 100, 200, 300):
        job = evict(pool, task, start, start + 50, saved_at=start + 48)
    assert (job.evictions, job.lost_s, job.hint) == (4, 8, None)
    (work,) = pool.totals.work.values()
    assert (work.seconds, work.wasted_s) == (200, 8)
