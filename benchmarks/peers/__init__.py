"""The contenders. Each runs in a process of its own: it does its job twice, and reports the second time."""
