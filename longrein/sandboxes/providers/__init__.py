"""The built-in sandbox providers."""
