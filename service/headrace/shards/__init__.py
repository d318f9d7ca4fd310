"""A dataset on disk: TFRecord files, stores, the commit log and its readers."""
