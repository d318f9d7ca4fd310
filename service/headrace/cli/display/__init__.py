"""What `check` and `inspect` share: sample values, and tables that fit a terminal."""
