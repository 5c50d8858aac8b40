"""Runs notebooks, and stores their outputs in a form that a git host can show. It needs the system's Chromium.

python -m notebooks.refresh [NOTEBOOK ...]
"""

import base64
import os
import shutil
import sys
import tempfile
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

FOLDER = Path(__file__).resolve().parent
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))


def run(path):
    """The notebook after a run from top to bottom, in a new kernel of this interpreter that opens no port."""
    notebook = nbformat.read(path, as_version=4)
    environment = os.environ | {"PYTHONPATH": str(FOLDER.parent), "JAX_PLATFORMS": "cpu"}
    with tempfile.TemporaryDirectory() as folder:
        kernels = KernelSpecManager(kernel_dirs=[])  # or a "python3" of another environment could be found first
        manager = AsyncKernelManager(kernel_spec_manager=kernels, transport="ipc", ip=str(Path(folder, "kernel")))
        client = NotebookClient(notebook, manager, timeout=900, record_timing=False, coalesce_streams=True)
        client.execute(cwd=folder, env=environment, cleanup_kc=True)
    return notebook


def photograph(notebook, page):
    """Git hosts strip the styles and scripts of HTML outputs, so each becomes a picture."""
    for output in (output for cell in notebook.cells for output in cell.get("outputs", ())):
        if html := output.get("data", {}).pop("text/html", None):
            page.set_content(f'<!doctype html><body style="margin:0;padding:8px;font-family:sans-serif">{html}')
            for folded in page.locator("summary", has_text="Memory over the step").all():
                folded.click()
            picture = page.locator("body").screenshot()
            output.data["image/png"] = base64.b64encode(picture).decode()


def main(paths):
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or sys.exit("this needs Chromium")
    for path in paths:
        notebook = run(path)
        notebook.metadata.language_info = {"name": "python"}
        with sync_playwright() as playwright:
            options = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-lcd-text"]
            browser = playwright.chromium.launch(executable_path=chromium, args=options)
            photograph(notebook, browser.new_page(offline=True, viewport={"width": 960, "height": 600}))
        nbformat.write(notebook, path)


if __name__ == "__main__":
    main(sys.argv[1:] or NOTEBOOKS)
