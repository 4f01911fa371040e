"""Jobs that the head keeps: how they are submitted, followed and fetched."""
