"""For the benchmarks that evict a program once it has saved."""

from gpugrid.bench.local_pool import wait_for
from gpugrid.client.jobs.handle import Job
from gpugrid.errors import JobError


def wait_for_save(job: Job, timeout_s: float, every_s: float) -> None:
    def is_saved() -> bool:
        if (info := job.info())["ended_at"]:
            raise JobError(f"the program ended before its save: {job.logs()[-300:]}")
        return any(task["last_save_age_s"] is not None for task in info["running"])

    wait_for(is_saved, "a save", timeout_s, every_s)
