"""Object storage: reading from and publishing to S3. s3fs is not imported until a URL is used."""
