"""The scheduler's side: admission, matchmaking, ranking and history."""
