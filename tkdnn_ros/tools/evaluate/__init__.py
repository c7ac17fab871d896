"""COCO AP of a detector on labelled images."""
