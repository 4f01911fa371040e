"""The definitions of scores and peaks, written out slowly."""

import numpy as np
import scipy.signal
from numpy.lib.stride_tricks import sliding_window_view


def noise(rng, shape, dtype):
    values = rng.standard_normal(shape)
    is_complex = np.dtype(dtype).kind == "c"
    return (values + 1j * rng.standard_normal(shape) if is_complex else values).astype(dtype)


def scores_of(x, h, normalize="none"):
    x, h = (np.asarray(each, np.result_type(each, float)) for each in (x, h))
    if normalize != "pearson":
        method = "auto" if np.isfinite(x).all() else "direct"
        scores = scipy.signal.correlate(x, h, "valid", method)
        return scores / np.linalg.norm(h) if normalize == "template" else scores
    h = (h - h.mean()) / np.linalg.norm(h - h.mean())
    if len(x) * len(h) > 10**7:  # only for plain noise, where sums lose nothing
        sums = (np.cumsum(np.r_[0, each]) for each in (x, abs(x) ** 2))
        first, second = (each[len(h) :] - each[: -len(h)] for each in sums)
        return scipy.signal.correlate(x, h, "valid") / np.sqrt(second - abs(first) ** 2 / len(h))
    windows = sliding_window_view(x, len(h))
    windows = windows - windows[:, :1]
    windows -= windows.mean(axis=1, keepdims=True)
    spreads = np.linalg.norm(windows, axis=1)
    return windows @ h.conj() / np.where(spreads == 0, 1, spreads)


def peaks_of(rows, threshold, gaps):
    """(offset, template) of each peak in rows of judged scores."""
    found = []
    for template, (row, gap) in enumerate(zip(rows, gaps, strict=True)):
        values = np.where(np.isnan(row), -np.inf, row)
        for offset in np.flatnonzero(row >= threshold):
            start = max(0, offset - gap)
            if start + np.argmax(values[start : offset + gap + 1]) == offset:
                found.append((int(offset), template))
    return sorted(found)
