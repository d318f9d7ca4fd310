"""Tries all that `run` would, without joining a group or leaving anything behind."""
