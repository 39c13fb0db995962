from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "notebooks"


def figures(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    return sum("image/png" in output.get("data", ()) for output in outputs)


@pytest.mark.notebooks
@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
def test_it_runs_and_draws_the_figures_that_it_keeps(path):
    import nbclient
    import nbformat

    notebook = nbformat.read(path, as_version=4)
    kept = figures(notebook)
    nbclient.execute(notebook, cwd=str(FOLDER))
    assert figures(notebook) == kept > 0
