"""Which worker gets which task, as pure decisions."""
