"""Runs plugin code when a host imports one of its modules, to patch what the host's own plugin system cannot reach.

`vlm_data_plugin.pth` loads this module in every interpreter of the environment, so the module imports only `sys`.
"""

import sys

TYPE_CHECKING = False  # so that not even `typing` is imported
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

_actions: "dict[str, Callable[[ModuleType], None]]" = {}


def after_import(name: str, action: "Callable[[ModuleType], None]") -> None:
    """Calls `action` with the module of that name as soon as the module has been imported."""
    _actions[name] = action


class _Finder:
    """An import finder that delegates to the other finders, and calls the registered action after the module runs."""

    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name not in _actions:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_act(module: "ModuleType") -> None:
                execute(module)
                if module.__name__ == name:  # one loader may serve many modules
                    _actions[name](module)

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


sys.meta_path.insert(0, _Finder())
