"""What is put on the PYTHONPATH of vLLM. It imports nothing of Longrein's, which vLLM's environment lacks."""
