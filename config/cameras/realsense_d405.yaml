# Objects in metres from a RealSense D405. docs/objects.md explains how to use this file.
#   ros2 launch realsense2_camera rs_launch.py enable_sync:=true
# Up to version 4.57.3 the driver names the D405's colour topic image_rect_raw. For a later one, use realsense.yaml.
/**:
  ros__parameters:
    model: yolox_s
    cameras: [/camera/camera/color/image_rect_raw]
    camera_names: [front]
    camera_info: /camera/camera/color/camera_info
    locate: depth
    depth: /camera/camera/depth/image_rect_raw
    # The robot must publish the transforms from these two frames to the driver's camera_link.
    target_frame: odom
    ground_frame: base_link
