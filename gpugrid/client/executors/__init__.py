"""The places where a job's tasks can run, behind one interface."""
