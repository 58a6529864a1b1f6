"""The delta codec and the versions of a policy."""
