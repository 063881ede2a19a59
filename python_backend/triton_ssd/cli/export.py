"""`triton-ssd export`."""

from pathlib import Path
from typing import Annotated

import typer

from triton_ssd.cli.console import console, resolved
from triton_ssd.cli.options import with_settings
from triton_ssd.config.settings import SERVE_ONLY, Settings
from triton_ssd.errors import StartupError


@with_settings(*SERVE_ONLY)
def export(
    settings: Settings,
    folder: Annotated[Path, typer.Argument(help="Where to write it.")],
    force: Annotated[bool, typer.Option("--force", help="Replace models of the same names in the folder.")] = False,
) -> None:
    """The settings become parameters in each model's config.pbtxt. The models need triton-ssd in Triton's Python.

    Such a server lacks what `serve` puts in front of Triton: the chat APIs, the keys and the checks of a request.
    """
    from triton_ssd.config.repository import MODEL_NAMES, write_repository

    try:
        if not force and (taken := [name for name in MODEL_NAMES if (folder / name).exists()]):
            raise StartupError(f"{folder} already has a model named {taken[0]}.", "Add --force to replace it.")
        write_repository(resolved(settings, elsewhere=True), folder)
    except OSError as error:
        raise StartupError(
            f"Cannot write to {folder}: {error.strerror}.", "Name a folder that you can write to."
        ) from error
    console.print(f"Wrote {folder}. Load it with tritonserver --model-repository, where triton-ssd is installed.")
