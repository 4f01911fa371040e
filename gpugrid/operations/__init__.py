"""The kinds of job, a folder each. `docs/architecture.md` says how to add one."""

NAMES = ("fft", "correlate", "filter", "search", "map", "run")
