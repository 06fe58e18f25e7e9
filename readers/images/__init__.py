"""Images: the files that list them, decoding, and transforms."""
