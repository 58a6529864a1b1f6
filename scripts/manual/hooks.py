"""The MkDocs hooks that fill in the reference, draw formulas and diagrams, and check links that leave the manual."""

import html
import logging
import re
from pathlib import Path
from typing import Any

from latex2mathml.converter import convert

from scripts.manual import commands, config, diagrams, metrics, python_api, routes

_GENERATORS = {
    "commands": commands.commands_page,
    "config": config.config_page,
    "metrics": metrics.metrics_page,
    "python": python_api.python_page,
    "routes": routes.routes_page,
}
_PLACEHOLDER = re.compile(r"<!-- `make docs` generates the rest: (\w+) -->")
_RELATIVE_LINK = re.compile(r"\[(?P<text>[^\]]*)\]\((?P<path>\.\./[^)#\s]*)[^)]*\)")
_FORMULA = re.compile(r'<(?P<tag>span|div) class="arithmatex">\\[(\[](?P<latex>.*?)\\[)\]]</(?P=tag)>', re.DOTALL)
_DIAGRAM = re.compile(r'<div class="dot">(?P<source>.*?)</div>', re.DOTALL)

_log = logging.getLogger("mkdocs.hooks")


def on_page_markdown(markdown: str, page: Any, config: Any, **_: Any) -> str:
    """Put the generated text in a page's placeholder, and unlink the files that the site does not have."""
    markdown = _PLACEHOLDER.sub(lambda match: _GENERATORS[match[1]](), markdown)
    if "```mermaid" in markdown:
        _log.warning(f"{page.file.src_uri} has a Mermaid diagram, which needs a network. Write it as a `dot` block.")
    page_file = Path(page.file.abs_src_path)
    docs_folder = Path(config.docs_dir)

    def without_outside_link(link: re.Match[str]) -> str:
        target = (page_file.parent / link["path"]).resolve()
        if target.is_relative_to(docs_folder):
            return link[0]
        if not target.exists():
            _log.warning(f"{page.file.src_uri} links to {link['path']}, which does not exist.")
        path = f"`{target.relative_to(docs_folder.parent)}`"
        return path if link["text"] == path else f"{link['text']} ({path})"

    return _RELATIVE_LINK.sub(without_outside_link, markdown)


def on_page_content(content: str, **_: Any) -> str:
    """Turn each formula into MathML and each diagram into SVG, which a browser shows with no script and no network."""

    def as_mathml(formula: re.Match[str]) -> str:
        return convert(html.unescape(formula["latex"]), display="block" if formula["tag"] == "div" else "inline")

    content = _FORMULA.sub(as_mathml, content)
    return _DIAGRAM.sub(lambda diagram: diagrams.draw(html.unescape(diagram["source"])), content)
