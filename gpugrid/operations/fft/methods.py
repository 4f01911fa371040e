"""`Grid`'s methods for the FFT."""

import os
from collections.abc import Iterable, Iterator
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from gpugrid.client.submitter import Submitter
from gpugrid.errors import InputError
from gpugrid.operations.fft.arrays import ArrayStream
from gpugrid.operations.fft.destination import Outputs
from gpugrid.operations.fft.live import LiveFft
from gpugrid.operations.fft.options import FftOptions
from gpugrid.operations.fft.plan import make_plan, open_input, plan_for
from gpugrid.operations.fft.run import FftRun
from gpugrid.options import keywords


class FftMethods(Submitter):
    """`Grid.fft`, `fft_stream` and `fft_axes`."""

    @keywords
    def fft(
        self,
        samples: Any,
        size: int,
        *,
        out: NDArray[Any] | str | os.PathLike[str] | None = None,
        force: bool = False,
        resume: bool = False,
        plot: str | os.PathLike[str] | None = None,
        **options: Unpack[FftOptions],
    ) -> NDArray[Any]:
        """The spectra of `samples`: a NumPy or Dask array, or the path of a recording.

        `size` is the samples in each transform. `out` is an array to fill, or a .npy file, which
        comes back mapped. `plot` is a .png file to draw. `force` replaces a file that exists, and
        `resume` goes on with an unfinished one.
        """
        picture = None if plot is None else os.fspath(plot)
        if out is None or isinstance(out, np.ndarray):
            outputs = Outputs(in_memory=True, array=out, plot=picture, force=force, resume=resume)
        elif os.fspath(out).lower().endswith(".npy"):
            outputs = Outputs(os.fspath(out), plot=picture, force=force, resume=resume)
        else:
            raise InputError(f"out is {os.fspath(out)!r}; name a .npy file, or give an array")
        recording = open_input(samples, options)
        run = FftRun(recording, plan_for(recording, size, options), outputs)
        run.write(self._run(run.operation))
        if (result := run.destination.array) is not None:
            return result
        mapped: NDArray[Any] = np.load(str(outputs.path), mmap_mode="r")
        return mapped

    @keywords
    def fft_stream(
        self, chunks: Iterable[Any], size: int, **options: Unpack[FftOptions]
    ) -> Iterator[NDArray[Any]]:
        """Blocks of spectra, in order, from an iterable of arrays that need never end.

        The arrays are one run of samples, so frames may span them. Each block holds the frames
        that one array completed, or part of them for an array larger than `chunk`. Another
        thread reads a bounded way ahead, and copies each array before it asks for the next.
        """
        stream = ArrayStream(chunks, options)
        if stream.layout:
            plan = make_plan(size, options, stream.name, stream.layout, None)
            for block in self._run(LiveFft(plan, stream.fill, is_pipe=False)):
                assert block is not None
                yield block.reshape(plan.shape(block.shape[1]))

    @keywords
    def fft_axes(self, samples: Any, size: int, **options: Unpack[FftOptions]) -> dict[str, Any]:
        """The axes of what fft() would return, without running it.

        The keys are ``frequencies_hz``, ``start_s``, ``row_s`` and ``settings``. Without a sample
        rate, frequencies are in cycles per sample and the times are None.
        """
        return plan_for(open_input(samples, options), size, options).axes()
