"""What must still hold at a replay, and what a function may not do."""
