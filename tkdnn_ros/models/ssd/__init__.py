"""MobileNetV2-SSD-Lite."""
