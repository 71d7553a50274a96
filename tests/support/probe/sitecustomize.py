"""With this folder on PYTHONPATH, every Trainer records what reaches its model. See `trainer_probe`."""

import os
import sys

_HOOKS = {
    "transformers.trainer": lambda module: __import__("trainer_probe").install(module.Trainer),
    # DeepSpeed would take minutes to compile a faster all-reduce for CPUs, and works without it.
    "deepspeed.comm.torch": lambda module: setattr(module, "build_shm_op", lambda: None),
    "llamafactory.train.tuner": lambda module: __import__("trainer_probe").allow_ray_on_cpus(module),
}
if "PROBE_MEGATRON" in os.environ and "RANK" in os.environ:
    _HOOKS["swift"] = lambda module: __import__("megatron_probe").install()


class _AfterLoading:
    def find_spec(self, name, path, target=None):
        if name not in _HOOKS:
            return None
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_probe(module):
            execute(module)
            _HOOKS[name](module)

        spec.loader.exec_module = execute_and_probe
        return spec


sys.meta_path.insert(0, _AfterLoading())
