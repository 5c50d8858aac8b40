"""The notebooks run from top to bottom, and what is stored in them suits a reader on a git host."""

import re

import nbformat
import pytest

from notebooks.refresh import FOLDER, NOTEBOOKS, run

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def outputs_of(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def count_of(kind, notebook):
    return sum(kind in output.get("data", ()) for output in outputs_of(notebook))


@pytest.mark.slow
@each_notebook
def test_it_runs_and_draws(path):
    notebook = run(path)
    assert count_of("text/html", notebook) == count_of("image/png", nbformat.read(path, as_version=4))
    assert [output.text for output in outputs_of(notebook) if output.get("name") == "stderr"] == []
    assert "ipykernel_" not in nbformat.writes(notebook)  # source lines name their cells


@each_notebook
def test_it_is_stored_small_with_pictures_and_no_machine_path(path):
    """`python -m notebooks.refresh` stores it so."""
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert path.stat().st_size < 200_000
    assert count_of("image/png", notebook) and not count_of("text/html", notebook)
    for output in outputs_of(notebook):
        assert not re.search(r"(?<![\w}])/\w+/|ipykernel_", output.get("text") or output.data["text/plain"])
    for cell in notebook.cells:
        for target in re.findall(r"\]\(([\w./-]+)\)", cell.source):
            assert (FOLDER / target).exists()


def test_the_readme_lists_every_notebook():
    listed = re.findall(r"\(notebooks/(.*?\.ipynb)\)", (FOLDER.parent / "README.md").read_text(encoding="utf-8"))
    assert listed == [path.name for path in NOTEBOOKS] != []
