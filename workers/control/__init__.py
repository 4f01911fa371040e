"""The owner's commands, and the socket through which they reach the agent."""
