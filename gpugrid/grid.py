"""The Python interface."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from distributed import Client
from numpy.typing import NDArray

from gpugrid import config
from gpugrid.client.executors.remote import open_session
from gpugrid.client.job import Job, Placement
from gpugrid.errors import InputError, suggestion
from gpugrid.operations.fft import arrays
from gpugrid.operations.fft.assembly import Assembly
from gpugrid.operations.fft.destination import Outputs
from gpugrid.operations.fft.options import FftOptions
from gpugrid.operations.fft.plan import make_plan
from gpugrid.operations.fft.run import FftRun, live_blocks, plan_for
from gpugrid.operations.map.operation import MapRun
from gpugrid.operations.map.options import MapOptions, check_inputs
from gpugrid.operations.map.packing import make_program
from gpugrid.operations.map.trace import Trace
from gpugrid.operations.search import plan as search_plan
from gpugrid.operations.search import results as search_results
from gpugrid.readers.opening import open_recording

StrPath = str | os.PathLike[str]


class Grid:
    """A pool of GPUs: the one at `scheduler`, the configured one, or else this machine's own.

    `scheduler` is an address, a Dask client, or ``"local"`` for this machine whatever is
    configured. `device` insists on ``"gpu"`` or ``"cpu"``. `require` and `rank` are expressions
    over a worker's facts, and `wait` bounds how long a job waits without a worker. With
    `isolate`, this machine's own grid runs tasks in a child process, where a crash is survived.
    """

    def __init__(
        self,
        scheduler: str | Client | None = None,
        *,
        device: str | None = None,
        require: str | None = None,
        rank: str | None = None,
        wait: str | float | None = None,
        config_file: StrPath | None = None,
        isolate: bool = False,
    ) -> None:
        settings = config.load(
            Path(config_file) if config_file else None,
            scheduler=None if isinstance(scheduler, Client) else scheduler,
            device=device,
            require=require,
            rank=rank,
            wait=wait,
        )
        self._placement = Placement.of(settings)
        target = scheduler if isinstance(scheduler, Client) else settings.scheduler
        self._session = open_session(target, settings, isolate)
        self._close = weakref.finalize(self, self._session.close)
        self._last: Job | None = None

    @property
    def summary(self) -> dict[str, Any]:
        """What the latest job did, as ``submit --json`` prints it."""
        return self._last.summary.as_dict() if self._last else {}

    def fft(
        self,
        samples: Any,
        size: int,
        *,
        out: NDArray[Any] | StrPath | None = None,
        force: bool = False,
        resume: bool = False,
        plot: StrPath | None = None,
        **options: Any,
    ) -> NDArray[Any]:
        """The spectra of `samples`: a NumPy or Dask array, or the path of a recording.

        `options` are those of ``submit fft``, with the same names: output, hop, window, tail,
        inverse, shift, db, scaling, average, channel, start, duration, chunk, latency, format,
        rate, center and iq. `out` is an array to fill, or a .npy file, which comes back mapped.
        """
        reading, fft_options = _split(size, options)
        picture = None if plot is None else os.fspath(plot)
        if out is None or isinstance(out, np.ndarray):
            outputs = Outputs(in_memory=True, array=out, plot=picture, force=force, resume=resume)
        elif os.fspath(out).lower().endswith(".npy"):
            outputs = Outputs(os.fspath(out), plot=picture, force=force, resume=resume)
        else:
            raise InputError(f"out is {os.fspath(out)!r}; name a .npy file, or give an array")
        with FftRun(open_recording(samples, **reading), fft_options, outputs) as run:
            run.run(self._job("fft"))
        if (result := run.destination.array) is not None:
            return result
        mapped: NDArray[Any] = np.load(str(outputs.path), mmap_mode="r")
        return mapped

    def fft_stream(
        self, chunks: Iterable[Any], size: int, **options: Any
    ) -> Iterator[NDArray[Any]]:
        """Blocks of spectra, in order, from an iterable of arrays that need never end.

        The arrays are one run of samples, so frames may span them. Each block holds the frames
        that one array completed, or part of them for an array larger than `chunk`. Another
        thread reads a bounded way ahead, and copies each array before it asks for the next.
        `options` are those of fft().
        """
        reading, fft_options = _split(size, options)
        return self._stream(self._job("fft"), chunks, reading, fft_options)

    def _stream(
        self, job: Job, chunks: Iterable[Any], reading: dict[str, Any], options: FftOptions
    ) -> Iterator[NDArray[Any]]:
        stream = arrays.ArrayStream(chunks, **reading)
        if stream.layout is None:
            return
        plan = make_plan(options, arrays.NAME, stream.layout, None)
        blocks = live_blocks(job, plan, Assembly(plan.spec), stream.fill, is_pipe=False)
        with job, contextlib.closing(blocks):
            for block in blocks:
                yield block.reshape(plan.shape(block.shape[1]))

    def fft_axes(self, samples: Any, size: int, **options: Any) -> dict[str, Any]:
        """The axes of what fft() would return, without running it.

        The keys are ``frequencies_hz``, ``start_s``, ``row_s`` and ``settings``. Without a sample
        rate, frequencies are in cycles per sample and the times are None.
        """
        reading, fft_options = _split(size, options)
        return plan_for(open_recording(samples, **reading), fft_options).axes()

    def search(
        self,
        input: Any = None,
        pattern: str | bytes | Iterable[str | bytes] | None = None,
        *,
        send_memory: bool = False,
        **options: Any,
    ) -> Any:
        """The ascending byte offsets of `pattern` in `input`: a path, an array or bytes.

        For a list of patterns, each row is an offset and the pattern's index. `options` are those
        of ``submit search``: hex, type, where, encoding, ignore_case, align, within, max_count,
        pid, chunk, and count, which returns a number. `type` defaults to an array's own.
        """
        plan = search_plan.make_plan(input, search_plan.options_of(pattern, options))
        return search_results.collect(self._job("search"), plan, send_memory)

    def map(
        self,
        function: Callable[..., Any],
        inputs: Iterable[Any],
        *,
        shared: Mapping[str, Any] | None = None,
        order: str = "auto",
        hints: Callable[[Any], float | tuple[float, float]] | None = None,
        errors: str = "raise",
        trace: StrPath | None = None,
    ) -> Iterator[Any]:
        """``function(input, **shared)`` for each input, in order, as the results are asked for.

        An input is an array, a .npy file, a plain value, or a tuple or dict of those, and `inputs`
        need never end. The function gets CuPy arrays on a GPU and NumPy arrays on a CPU, and its
        arrays come back as NumPy's. The arrays in `shared` are uploaded once to each worker.

        `order` is that of the calls within a batch: auto, organ-pipe, ascending, descending or
        given. For auto, ``hints(input)`` may give a call's seconds on the GPU, or those and the
        bytes of its result. A failed input raises TaskError, which ``errors="return"`` gives in
        the result's place. `trace` is a file for a timeline that Perfetto opens.
        """
        options = MapOptions({} if shared is None else shared, order, hints, errors)
        program = make_program(function, options.shared)
        check_inputs(inputs)
        return self._results(MapRun(self._job("map"), program, inputs, options), trace)

    def _results(self, run: MapRun, trace: StrPath | None) -> Iterator[Any]:
        # As a method, it keeps the grid open for a caller who holds only the results.
        self._check_open()
        with (
            Trace(trace, force=True) if trace else contextlib.nullcontext() as timeline,
            contextlib.closing(run.results(timeline)) as results,
        ):
            for result in results:
                yield result
                self._check_open()

    def _check_open(self) -> None:
        if not self._close.alive:
            raise InputError("this Grid is closed; use it inside its `with` block")

    def _job(self, kind: str) -> Job:
        self._check_open()
        self._last = Job(self._session, kind, self._placement)
        return self._last

    def close(self) -> None:
        """Stop the embedded grid, or disconnect. A Dask client that was passed in stays open."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _split(size: int, options: dict[str, Any]) -> tuple[dict[str, Any], FftOptions]:
    """How to read the input, and what to compute."""
    names = {"format": "format", "rate": "rate_hz", "center": "center_hz", "iq": "iq"}
    known = [*names, *FftOptions.__dataclass_fields__]
    if unknown := next((name for name in options if name not in known), None):
        raise InputError(f"unknown option {unknown!r}; {suggestion(unknown, known)}")
    reading = {theirs: options.pop(ours) for ours, theirs in names.items() if ours in options}
    return reading, FftOptions(size, **options)
