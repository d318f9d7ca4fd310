"""What `headrace inspect` finds, and how it shows it."""
