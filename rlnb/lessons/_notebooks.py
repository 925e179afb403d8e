"""Handing the notebooks to a reader, and storing them with fresh outputs."""

import shutil
from collections.abc import Iterator
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


def notebook_folder() -> Path:
    """A wheel carries the notebooks inside the package; a clone keeps them beside it."""
    inside = _PACKAGE / "notebooks"
    return inside if inside.is_dir() else _PACKAGE.parent / "notebooks"


def copy_notebooks(destination: Path) -> Iterator[str]:
    """Copy what `destination` lacks, and yield a line about each file. Nothing is overwritten."""
    if destination.exists() and not destination.is_dir():
        raise NotADirectoryError(f"{destination} is a file. Name a folder for the notebooks.")
    destination.mkdir(parents=True, exist_ok=True)
    folder = notebook_folder()
    for original in [*sorted(folder.glob("*.ipynb")), folder / "conftest.py"]:
        copy = destination / original.name
        if not copy.exists():
            shutil.copyfile(original, copy)
            yield f"wrote {copy}"
        elif copy.read_bytes() == original.read_bytes():
            yield f"kept  {copy}"
        else:
            yield f"kept  {copy} (it differs; move it away to get this version)"


def refresh_notebook(path: Path) -> None:
    """Run a notebook from the top, and store its outputs if no cell raises."""
    import nbformat
    from jupyter_client import AsyncKernelManager
    from jupyter_client.kernelspec import KernelSpecManager
    from nbclient import NotebookClient
    from nbclient.exceptions import CellExecutionError

    notebook = nbformat.read(path, as_version=4)
    # With no folders to search, "python3" can only mean the interpreter that is running.
    kernel = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    client = NotebookClient(
        notebook,
        km=kernel,
        record_timing=False,
        coalesce_streams=True,
        store_widget_state=False,  # without a kernel the controls would do nothing
        resources={"metadata": {"path": str(path.parent)}},
    )
    try:
        client.execute(cleanup_kc=True)
    except CellExecutionError as error:
        raise ValueError(f"{path} was left as it was. {error}") from None
    notebook.metadata.pop("widgets", None)
    notebook.metadata["language_info"] = {"name": "python"}
    nbformat.write(notebook, path)
