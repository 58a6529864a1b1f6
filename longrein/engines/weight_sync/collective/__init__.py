"""The collective transport: whole tensors are broadcast from the ranks into the engines' own workers."""
