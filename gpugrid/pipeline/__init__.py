"""The engine that moves chunks through a device, with a CUDA and a CPU back end."""
