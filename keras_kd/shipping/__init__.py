"""What a student is worth, and the file that serves it."""
