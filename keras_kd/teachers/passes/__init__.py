"""The ways in which a teacher's model is run."""
