"""Changes to committed datasets: compaction, retention, erasure and replay."""
