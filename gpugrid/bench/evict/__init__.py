"""How fast the owner gets the GPU back, and what the agent costs meanwhile."""
