"""The teacher's answers, computed once for each input row."""
