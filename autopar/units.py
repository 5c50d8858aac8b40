"""Figures as people read them."""


def _scaled(figure: float, units: tuple[str, ...]) -> str:
    for unit in units[:-1]:
        if abs(figure) < 999.5:
            return f"{figure:.3g} {unit}"
        figure /= 1000
    return f"{figure:,.0f} {units[-1]}" if abs(figure) >= 999.5 else f"{figure:.3g} {units[-1]}"


def in_bytes(count: float) -> str:
    return _scaled(count, ("B", "kB", "MB", "GB", "TB", "PB"))


def in_flops(count: float) -> str:
    return _scaled(count, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP", "EFLOP"))


def in_seconds(seconds: float) -> str:
    return _scaled(seconds * 1e9, ("ns", "us", "ms", "s")) if seconds else "0 s"
