"""Joins committed datasets into another: labels within a window, and lookups at a point in time."""
