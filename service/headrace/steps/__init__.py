"""Row steps: `features.add`, `where`, `sample` and `time`."""
