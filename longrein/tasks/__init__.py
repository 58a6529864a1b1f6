"""What to do and how it is scored."""
