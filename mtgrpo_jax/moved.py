"""Keeps the import paths of earlier releases working. Nothing in the project uses them."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MODULES = {
    "mtgrpo_jax.model.blockwise": "mtgrpo_jax.model.kernels.blockwise",
    "mtgrpo_jax.model.products": "mtgrpo_jax.model.kernels.products",
}


class _OldPaths(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MODULES[module.__name__])


sys.meta_path.append(_OldPaths())
