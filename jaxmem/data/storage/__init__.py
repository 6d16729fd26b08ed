"""Bytes from disks and buckets: requests, retries, local copies and the cache of indexes."""
