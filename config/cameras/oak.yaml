# Objects in metres from an OAK-D camera. docs/objects.md explains how to use this file.
#   ros2 launch depthai_ros_driver camera.launch.py parent_frame:=base_link cam_pos_x:=0.2 cam_pos_z:=0.5
# The cam_pos, cam_roll, cam_pitch and cam_yaw arguments say where the camera is on the robot.
/**:
  ros__parameters:
    model: yolox_s
    cameras: [/oak/rgb/image_raw]
    camera_names: [front]
    camera_info: /oak/rgb/camera_info
    locate: depth
    depth: /oak/stereo/image_raw
    target_frame: odom
    ground_frame: base_link
