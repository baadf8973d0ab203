"""What a rule reports."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """One fault that a diagnosis found.

    Attributes:
        kind: Its name, such as "dead_units".
        message: What was measured, and what that means.
        remedy: What to do, as YAML for a recipe: a comment, and keys where keys can do it.
        evidence: The main numbers behind the message, by name.
    """

    kind: str
    message: str
    remedy: str
    evidence: dict[str, float]
