"""Messages to tokens and back, such that a model's earlier turns keep the ids that it sampled.

`chat_model.py` loads a model's tokenizer and chat template. `aligner.py` turns a request into prompt ids.
`detokenizer.py` and `parser.py` turn sampled ids into reasoning, text and tool calls.
"""
