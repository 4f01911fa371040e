"""Moves bulk bytes between a job's home and its workers, past the scheduler's event loop.

A home is the attached submitter or the head. Workers ask and homes answer, over wires that begin
as connections to a Dask port. A submitter opens no port, so it dials when the head says that a
worker has rung.
"""
