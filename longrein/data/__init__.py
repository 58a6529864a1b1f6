"""Reading rows of tasks or examples from files, folders and the Hugging Face hub.

`rows.load_rows` is the way in. `readers` picks a reader by the source, and each format has a module.
"""
