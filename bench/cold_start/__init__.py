"""The time from an empty cache to Ready, from servers that cap each connection."""
