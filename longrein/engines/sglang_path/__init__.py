"""What is put on the PYTHONPATH of SGLang. It imports nothing of Longrein's, which SGLang's environment lacks."""
