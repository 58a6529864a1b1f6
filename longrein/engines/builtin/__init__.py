"""An engine on transformers that speaks the part of SGLang's HTTP API that we use."""
