"""Longrein's public surface, read from the code. The manual's reference and `tests/public_api.txt` are made from it."""
