"""The plan that follows from `compile`, the loop that runs it, and saving."""
