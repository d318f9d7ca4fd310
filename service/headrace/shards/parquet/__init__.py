"""Parquet shards. Importing anything here loads pyarrow."""
