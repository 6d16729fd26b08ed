"""Sources whose files hold the images themselves: WebDataset's tar shards and Parquet."""
