"""The lender's desktop: sensors, the idle policy, and the workers that it starts and evicts."""
