"""What places boxes in metres: CameraInfo, depth, clouds and transforms, paired with frames by their stamps."""
