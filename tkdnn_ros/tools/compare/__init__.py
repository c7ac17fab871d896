"""Whether two bags of results show the same boxes, and where they do not."""
