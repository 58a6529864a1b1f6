"""Isolated commands."""
