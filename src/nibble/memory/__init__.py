"""The planner, which is arithmetic, and the profiler, which is measurement. Only that needs Megatron."""

from nibble.memory.fit import check_fits

__all__ = ["check_fits"]
