"""From a batch to its targets: the teacher's frozen pass, and the cache around it."""
