"""The accuracy of a model on labelled images: COCO AP, or the mean IoU of a class map."""
