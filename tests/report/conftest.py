from written_logs import folder  # noqa: F401
