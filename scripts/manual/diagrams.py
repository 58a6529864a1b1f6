"""Diagrams, which pages write in Graphviz's language and the build draws, so that a browser needs no script."""

import pygraphviz

_TEXT = 'fontname="Helvetica,Arial,sans-serif" fontsize=12'
# Once any node has a label, pygraphviz leaves the others blank unless the default, the node's name, is spelled out.
_NODE = r'shape=box style=rounded label="\N"'
_DEFAULTS = f"graph [{_TEXT} bgcolor=transparent] node [{_TEXT} {_NODE}] edge [{_TEXT}]"


def draw(source: str) -> str:
    """Return a graph as inline SVG. `docs/assets/manual.css` gives its black parts the page's text color."""
    graph = pygraphviz.AGraph(string=source.replace("{", "{" + _DEFAULTS, 1))
    document = graph.draw(format="svg", prog="dot").decode()
    return f'<div class="diagram">{document[document.index("<svg") :]}</div>'
