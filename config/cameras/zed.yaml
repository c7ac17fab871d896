# Objects in metres from a ZED stereo camera. docs/objects.md explains how to use this file.
#   ros2 launch zed_wrapper zed_camera.launch.py camera_model:=zed2i publish_tf:=false
# Without publish_tf:=false, the wrapper makes odom the parent of zed_camera_link, in place of the robot.
/**:
  ros__parameters:
    model: yolox_s
    # Before version 5.1 of the wrapper, these two end in rgb/image_rect_color and rgb/camera_info.
    cameras: [/zed/zed_node/rgb/color/rect/image]
    camera_info: /zed/zed_node/rgb/color/rect/camera_info
    camera_names: [front]
    locate: depth
    depth: /zed/zed_node/depth/depth_registered
    # The robot must publish the transforms from these two frames to the wrapper's zed_camera_link.
    target_frame: odom
    ground_frame: base_link
