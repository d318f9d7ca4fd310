"""Avro: schemas compile to a flat plan, which one kernel runs."""
