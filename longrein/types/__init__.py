"""The records that the parts pass to each other, and the errors that they raise. Nothing here does any I/O."""
