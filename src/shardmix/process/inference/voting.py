"""Says how many of a field's first samples must agree to decide its kind."""


def is_majority(count: int, total: int) -> bool:
    """Tell whether `count` is more than half of `total`, or exactly half and more than one."""
    return 2 * count > total or (2 * count == total and count > 1)
