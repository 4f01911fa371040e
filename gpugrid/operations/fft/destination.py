"""An FFT job's outputs."""

from typing import Any

from gpugrid.client import log
from gpugrid.errors import InputError
from gpugrid.operations.common.destination import STDOUT_CSV, Destination, Outputs
from gpugrid.operations.common.targets import NpyTarget
from gpugrid.operations.fft import targets
from gpugrid.operations.fft.operation import Block, Fft, StoredFft
from gpugrid.operations.fft.plot import PlotRanges


class FftDestination(Destination[Block]):
    """Takes blocks of spectra."""

    def __init__(self, fft: Fft, outputs: Outputs, ranges: PlotRanges) -> None:
        self._fft, self._plan, self._ranges, self.rows = fft, fft.plan, ranges, 0
        super().__init__(fft.recording, outputs, fft.plan.settings(), repr(ranges))

    def _open(self) -> None:
        plan, outputs = self._plan, self._outputs
        if outputs.plot is not None:
            if plan.spec.inverse:
                raise InputError("--plot draws spectra; leave it out, or leave out --inverse")
            self._targets.append(targets.PlotTarget(plan, self._open_plot(), self._ranges))
        elif self._ranges != PlotRanges():
            raise InputError("a range is given, but nothing is drawn; pass --plot")
        if outputs.axes is not None:
            targets.write_axes(plan, self._open_file(outputs.axes))
        if outputs.path and outputs.path.lower().endswith(".csv"):
            file = None if outputs.path == STDOUT_CSV else self._open_main(outputs.path)
            self._targets.append(targets.CsvTarget(plan, file))
        else:
            self._open_rows(plan.row_shape)
        if not isinstance(self._fft, StoredFft):
            return
        self._fft.direct = self.direct
        if self.resumed:
            self._fft.resume(self.resumed)
            self.rows = self._fft.assembly.rows
            log.warning("resuming at frame %d of %d", self._fft.assembly.frames, plan.frames)
            *pictures, main = self._targets
            if pictures and isinstance(main, NpyTarget):
                for block, first_row in main.written(self.rows):
                    pictures[0].add(block, first_row)

    def add(self, item: Block) -> None:
        """Take the next rows. None says that there are none, or that a worker wrote them."""
        if item is None:
            self.rows = self._fft.assembly.rows
        else:
            for target in self._targets:
                target.add(item, self.rows)
            self.rows += item.shape[1]
        if self._checkpoints and self._fft.assembly.frames < self._plan.frames:
            self._checkpoints.note(self._fft.assembly.progress)

    def details(self) -> dict[str, Any]:
        shape = self._plan.row_shape
        return {"shape": list(shape.with_rows(self.rows)), "dtype": shape.dtype.name}

    def _salvage(self) -> bool:
        if self._plan.is_one_row and not self.rows:
            self.add(self._fft.assembly.last_row())
        return self.rows > 0
