"""The backend on torch's FSDP2, which trains a transformers model as it is."""
