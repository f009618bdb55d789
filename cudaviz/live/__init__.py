"""Batches on their way: the feed, the bounded store and the file that grows on disk."""
