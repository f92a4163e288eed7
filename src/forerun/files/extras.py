"""Importing what only an extra installs."""

import importlib
import importlib.util
import os
from typing import Any

from forerun.files.errors import UserError


def import_extra(
    module: str, extra: str, purpose: str, path: str | os.PathLike[str] | None = None
) -> Any:
    """Return the module, or say which extra `purpose` needs."""
    package = module.partition(".")[0]
    if importlib.util.find_spec(package) is None:
        cause = f"{purpose} needs {package}, which is not installed"
        raise UserError(f"{cause}; run: pip install 'forerun[{extra}]'", path)
    return importlib.import_module(module)
