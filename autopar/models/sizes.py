"""Checks on the sizes in a model's configuration."""


def size_problems(config: object, required: tuple[str, ...], optional: tuple[str, ...]) -> list[str]:
    """A sentence for each of those fields that is no positive integer. The `optional` ones may be None."""
    names = [*required, *(name for name in optional if getattr(config, name) is not None)]
    sizes = {name: getattr(config, name) for name in names}
    return [
        f"{name} is {size!r}, but must be an integer from 1 to 2**31 - 1"
        for name, size in sizes.items()
        if type(size) is not int or not 1 <= size < 2**31
    ]


def multiple_problems(config: object, whole: str, part: str) -> list[str]:
    size, divisor = getattr(config, whole), getattr(config, part)
    return [f"{whole} is {size}, but must be a multiple of {part}, which is {divisor}"] if size % divisor else []
