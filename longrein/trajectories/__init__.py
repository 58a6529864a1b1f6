"""The token tree and its store."""
