"""Images in requests: their limits, and how they are read, fetched, hashed and decoded."""
