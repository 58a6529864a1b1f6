"""Which arguments a chat template takes, read from its source."""

from jinja2 import meta, nodes


def argument_names(template: nodes.Template) -> set[str]:
    """Find the names that a template reads from outside.

    A name that the template also assigns counts only if it first looks for a given value.
    """
    assigned = {name.name for name in template.find_all(nodes.Name) if name.ctx != "load"}
    internal = assigned - _names_looked_for(template)
    return meta.find_undeclared_variables(template) - internal


def _names_looked_for(template: nodes.Template) -> set[str]:
    """Find the names in `x is defined`, `x | default(...)` and `set x = x or "high"`."""
    tested = [test.node for test in template.find_all(nodes.Test) if test.name in ("defined", "undefined")]
    defaulted = [applied.node for applied in template.find_all(nodes.Filter) if applied.name in ("default", "d")]
    names = {node.name for node in (*tested, *defaulted) if isinstance(node, nodes.Name)}
    for assignment in template.find_all(nodes.Assign):
        names_read = {name.name for name in assignment.node.find_all(nodes.Name)}
        if isinstance(assignment.target, nodes.Name) and assignment.target.name in names_read:
            names.add(assignment.target.name)
    return names
