"""The benchmarks' tables as Markdown, ready for the docs."""


def table(head: list[str], lines: list[list[str]]) -> str:
    """The first column is aligned left, and the others right. Without lines, there is no table."""
    rule = ["---", *["---:"] * (len(head) - 1)]
    return "\n".join(f"| {' | '.join(line)} |" for line in (head, rule, *lines)) if lines else ""


def verdict(met: bool) -> str:
    """A missed target stands out."""
    return "yes" if met else "**no**"
