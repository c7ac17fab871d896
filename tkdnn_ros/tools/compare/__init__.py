"""Whether two bags of results show the same boxes, objects and obstacles, and where they do not."""
