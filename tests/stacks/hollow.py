"""Doubles of packages that need ROCm or a GPU. Tests put this file's text into images."""

import os
import sys
import types
from importlib.machinery import ModuleSpec


class Anything(type):
    """A class whose every attribute is another: enough to import, annotate and derive with."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return Anything(name, (), {})


class HollowModule(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return HollowModule(f"{self.__name__}.{name}") if name.islower() else Anything(name, (), {})


class HollowFinder:
    """Makes up every module whose name starts with one of the prefixes."""

    def __init__(self, *prefixes):
        self.prefixes = prefixes

    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if name.startswith(self.prefixes) else None

    def create_module(self, spec):
        return HollowModule(spec.name)

    def exec_module(self, module):
        pass


def show_sglang_a_gpu():
    """Answer what SGLang's layers ask about the GPU as they are imported."""
    os.environ["SGLANG_USE_AITER"] = "0"
    sys.meta_path.insert(
        0, HollowFinder("aiter", "mooncake", "sgl_kernel.")
    )  # native code of the real base
    import torch

    properties = types.SimpleNamespace(
        gcnArchName="gfx942", major=9, minor=4, multi_processor_count=304
    )
    torch.cuda.get_device_properties = lambda *_: properties
    torch.cuda.get_device_capability = lambda *_: (9, 4)
    from sglang.srt import utils

    utils.get_device_capability = utils.common.get_device_capability = (
        torch.cuda.get_device_capability
    )


def add_what_only_the_miles_fork_has():
    """Miles's weight transfer names these, and SGLang's releases lack them."""
    from sglang.srt.distributed import parallel_state

    for name in ("ParallelismContext", "RankParallelismConfig"):
        vars(parallel_state).setdefault(name, Anything(name, (), {}))
    sys.meta_path.append(HollowFinder("sglang.srt.model_loader.parameter_mapper"))
