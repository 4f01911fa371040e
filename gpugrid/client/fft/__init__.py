"""FFT jobs: from options to tasks, and from results to outputs."""
