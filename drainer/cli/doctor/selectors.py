"""Kubernetes label selectors."""

from collections.abc import Mapping

from drainer.cli.installation import Json


def matches(selector: Json | None, labels: Mapping[str, str]) -> bool:
    """An empty selector matches everything."""
    selector = selector or {}
    if not (selector.get("matchLabels") or {}).items() <= labels.items():
        return False
    for rule in selector.get("matchExpressions") or ():
        operator = rule["operator"]
        held = labels.get(rule["key"]) in rule["values"] if operator.endswith("In") else rule["key"] in labels
        if held != (operator in ("In", "Exists")):
            return False
    return True
