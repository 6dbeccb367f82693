"""The loss of a batch, and its logs."""
