"""With this folder on PYTHONPATH, every Trainer records what reaches its model. See `trainer_probe`."""

import sys


class _AfterTrainerLoads:
    def find_spec(self, name, path, target=None):
        if name != "transformers.trainer":
            return None
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_probe(module):
            execute(module)
            __import__("trainer_probe").install(module.Trainer)

        spec.loader.exec_module = execute_and_probe
        return spec


sys.meta_path.insert(0, _AfterTrainerLoads())
