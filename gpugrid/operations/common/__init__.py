"""What the operations on recordings share: reading, streams, outputs, resuming and many inputs."""
