"""A dataset on disk: TFRecord and Parquet files, stores, the commit log and its readers."""
