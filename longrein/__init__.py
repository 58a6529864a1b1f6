"""Longrein trains the model behind an agent without touching the agent.

The names in `__init__.pyi` are the public Python API. Everything in the subpackages is internal. A name is imported
when it is first used, so that no process pays for the parts that it leaves alone.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
