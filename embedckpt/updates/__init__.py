"""Changing a store's rows in small steps: batch files, row patches, their reclamation, and accumulators."""
