"""From a batch to the teacher's answers."""
