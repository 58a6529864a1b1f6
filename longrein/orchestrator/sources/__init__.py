"""Where the training loop gets its batches."""
