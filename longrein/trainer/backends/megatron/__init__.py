"""The backend on megatron-core, for models that need pipeline or expert parallelism."""
