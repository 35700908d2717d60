"""What operators ask for: status, the doctor, search, retries, pruning and migrating."""
