"""What a dataset records about itself: features files, log entries and their summaries."""
