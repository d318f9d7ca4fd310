"""How a message says which schema wrote it. The framing is configured, never guessed."""
