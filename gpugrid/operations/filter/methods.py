"""`Grid`'s method for a filter."""

from typing import Any, Unpack

from numpy.typing import NDArray

from gpugrid.client.submitter import Submitter
from gpugrid.operations.common.destination import Outputs
from gpugrid.operations.correlate.destination import open_run
from gpugrid.operations.filter.operation import Filter, load_taps
from gpugrid.operations.filter.options import FilterOptions
from gpugrid.options import keywords


class FilterMethods(Submitter):
    """`Grid.filter`."""

    @keywords
    def filter(
        self,
        samples: Any,
        taps: Any,
        *,
        out: Any = None,
        force: bool = False,
        resume: bool = False,
        **options: Unpack[FilterOptions],
    ) -> NDArray[Any]:
        """``scipy.signal.lfilter(taps, 1, samples)[::decimate]``, with a row for each channel.

        `samples` and `taps` are arrays or paths. `out`, `force` and `resume` are as for fft().
        """
        outputs = Outputs.in_python(out, None, force, resume)
        run = open_run(Filter(samples, load_taps(taps, options), options), outputs)
        run.write(self._run(run.operation))
        result: NDArray[Any] = run.destination.result()
        return result
