"""Images as cameras and files hold them: pixel encodings, compressed images and video."""
