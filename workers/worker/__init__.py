"""The process that serves one lent device."""
