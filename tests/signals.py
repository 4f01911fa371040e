"""Inputs, and a plain double-precision reference for what the FFT should make of them."""

import numpy as np


def noise(count, dtype=np.complex64, seed=0):
    values = np.random.default_rng(seed).standard_normal(2 * count)
    return (values.view(complex) if np.dtype(dtype).kind == "c" else values[:count]).astype(dtype)


def spectra(samples, size, hop=None, window=None, pad=False):
    hop = hop or size
    samples = np.asarray(samples, complex if np.iscomplexobj(samples) else float)
    starts = list(range(0, len(samples) - size + 1, hop))
    covered = starts[-1] + size if starts else 0
    if pad and len(samples) > max(covered, len(starts) * hop):
        starts.append(len(starts) * hop)
    padded = np.concatenate([samples, np.zeros(size)])
    frames = np.array([padded[start : start + size] for start in starts]).reshape(-1, size)
    frames = frames if window is None else frames * window
    return np.fft.fft(frames) if np.iscomplexobj(samples) else np.fft.rfft(frames)


def assert_close(actual, expected, limit=1e-5):
    assert actual.shape == np.shape(expected)
    assert np.linalg.norm(actual - expected) <= limit * np.linalg.norm(expected)
