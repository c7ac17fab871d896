"""Pictures as cameras and files hold them: pixel encodings, compressed pictures and video."""
