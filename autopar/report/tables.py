"""Plain-text tables."""

import io
from collections.abc import Iterable, Sequence


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], numeric: Sequence[str] = ()) -> str:
    """Cells are shown as they are: never wrapped, cut or read as markup. `numeric` columns align right."""
    # Imported here so that `import autopar` stays quick.
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=None, padding=(0, 0, 0, 2), pad_edge=True)
    for header in headers:
        grid.add_column(Text(header), justify="right" if header in numeric else "left", no_wrap=True)
    for row in rows:
        grid.add_row(*(Text(str(cell)) for cell in row))
    text = io.StringIO()
    Console(file=text, width=10_000, color_system=None, force_jupyter=False).print(grid)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
