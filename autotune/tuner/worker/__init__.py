"""The subprocesses that compile, check and time configs."""
