"""Where a dataset lives: local disk or an object store, behind one interface."""
