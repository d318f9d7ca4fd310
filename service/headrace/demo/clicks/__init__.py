"""`headrace demo --clicks`: the second tutorial. It copies `project/` into the folder of each run."""
