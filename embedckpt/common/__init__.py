"""What every layer needs: errors, dtypes, checksums, buffers and records. No I/O."""
