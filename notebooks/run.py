"""Executes the notebooks, or those named. Each cell runs twice, and then all again backwards."""

import sys
import time
from pathlib import Path

import nbclient
import nbformat


def run(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    if any(cell.outputs for cell in cells):
        sys.exit(f"{path} is stored with outputs. Clear them before you commit it.")
    order = [*(cell for cell in cells for _ in range(2)), *reversed(cells)]
    notebook.cells = [nbformat.v4.new_code_cell(cell.source) for cell in order]
    start = time.perf_counter()
    nbclient.execute(notebook, cwd=str(path.parent), timeout=600)
    print(f"{path.name}: {len(order)} cell runs in {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    for name in sys.argv[1:] or sorted(Path(__file__).parent.glob("*.ipynb")):
        run(Path(name))
