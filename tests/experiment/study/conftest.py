from written_logs import folder, gpu_folder  # noqa: F401
