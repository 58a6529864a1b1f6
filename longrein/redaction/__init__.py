"""Recognizing secret keys in text, and masking them before the text is stored or shown."""
