"""The planner, which is arithmetic, and the profiler, which is measurement. Only that needs Megatron."""
