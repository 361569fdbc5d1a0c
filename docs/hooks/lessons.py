"""Put the lessons in the site, with the outputs that they store, and offer each as a download."""

from pathlib import Path

import nbformat
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from nbconvert import MarkdownExporter

FOLDER = Path(__file__).parents[2] / "notebooks"
LESSONS = sorted(FOLDER.glob("*.ipynb"))


def on_config(config: MkDocsConfig) -> None:
    pages = ["lessons/README.md", *(f"lessons/{path.stem}.md" for path in LESSONS)]
    config.nav[0]["Tutorial"].append({"Lessons": pages})


def on_files(files: Files, config: MkDocsConfig) -> None:
    def add(name: str, content: str | bytes) -> None:
        files.append(File.generated(config, f"lessons/{name}", content=content))

    add("README.md", _with_links_to_pages((FOLDER / "README.md").read_text(encoding="utf-8")))
    for path in [*LESSONS, *(FOLDER / "data").iterdir()]:
        add(path.relative_to(FOLDER).as_posix(), path.read_bytes())
    for path in LESSONS:
        notebook = nbformat.read(path, as_version=4)
        for cell in notebook.cells:
            if cell.cell_type == "code":  # a progress bar leaves an empty output, of which nbconvert would warn
                cell.outputs = [output for output in cell.outputs if output.get("data") != {}]
        text, resources = MarkdownExporter().from_notebook_node(notebook, {"output_files_dir": f"{path.stem}-figures"})
        add(f"{path.stem}.md", f"{_with_links_to_pages(text)}\n\n[Download this lesson]({path.name})\n")
        for name, image in resources["outputs"].items():
            add(name, image)


def _with_links_to_pages(text: str) -> str:
    return text.replace(".ipynb)", ".md)").replace("](../docs/", "](../")
