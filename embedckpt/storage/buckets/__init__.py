"""Google Cloud Storage and S3. Their libraries are imported only when a bucket is first used."""
