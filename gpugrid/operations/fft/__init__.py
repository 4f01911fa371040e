"""Chunked Fourier transforms."""
