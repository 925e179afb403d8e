"""From steps to a batch: copy each one, stack them, and give every batch the same layout."""
