"""Processes, HTTP servers, files and the run folder: the plumbing that every part stands on."""
