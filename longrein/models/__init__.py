"""Finding a Hugging Face model's files and running the model, as the engine and the trainer both do."""
