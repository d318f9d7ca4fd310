"""The part of the Riegeli/records format that .cpb files use.

A "group" here is what Riegeli calls a chunk: a run of records under one header.
"""
