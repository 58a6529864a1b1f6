"""Sends metrics and spans to outside services."""
