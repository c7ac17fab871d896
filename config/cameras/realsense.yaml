# Objects in metres from a RealSense D400 camera. docs/objects.md explains how to use this file.
#   ros2 launch realsense2_camera rs_launch.py enable_sync:=true
# enable_sync gives the colour and depth images the same stamp. The driver need not align them.
# For a D405 under driver 4.57.3 or earlier, use realsense_d405.yaml.
/**:
  ros__parameters:
    model: yolox_s
    cameras: [/camera/camera/color/image_raw]
    camera_names: [front]
    camera_info: /camera/camera/color/camera_info
    locate: depth
    # With align_depth.enable:=true, /camera/camera/aligned_depth_to_color/image_raw works too.
    depth: /camera/camera/depth/image_rect_raw
    # The robot must publish the transforms from these two frames to the driver's camera_link.
    target_frame: odom
    ground_frame: base_link
