"""Python runs this file at the start of each of SGLang's processes. It applies the stand-ins."""

import sys
from importlib.machinery import PathFinder

from stand_ins import STAND_INS


class PatchOnImport:
    """Patches a module when SGLang imports it, so that no process imports more than it would have."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name not in STAND_INS or not (spec := PathFinder.find_spec(name, path)):
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            STAND_INS[name](module)

        spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, PatchOnImport)
