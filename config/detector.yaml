# The detector's parameters. Copy this file, and launch with params_file:=YOUR_COPY.
# A launch argument beats this file, which beats the model file's defaults. So a line stays
# commented out until you mean to set it; each shows the default. docs/node.md explains them.
/**:  # any node name, in any namespace
  ros__parameters:
    model: yolox_s
    cameras: [image_raw]

    # Where the model does not say these itself
    # weights: ""
    # labels: ""
    # family: ""
    # task: ""
    # input_size: ""  # such as 416x416

    # Which boxes to report; these can change while the node runs
    # threshold: 0.3
    # nms_iou: 0.45
    # max_detections: 100
    # classes: ""  # such as [person, car]
    # class_thresholds: ""  # such as person=0.25,car=0.5
    # agnostic_nms: false

    # How a camera is mounted. camera.NAME.OPTION sets one camera's own; docs/cameras.md explains them
    # rotate: 0
    # crop: ""  # such as 0,270,1920,810
    # tiles: 1x1
    # tile_overlap: 0.2
    # ignore: ""
    # enabled: true

    # When a camera counts as blind
    # dark_level: 24
    # bright_level: 230
    # min_contrast: 16
    # frozen_s: 2.0
    # late_ms: 1000.0
    # future_ms: 200.0

    # The images for people to watch
    # annotated_width: 0
    # annotated_rate_hz: 0.0

    # The engine
    # precision: fp16
    # calibration: ""
    # backend: auto
    # max_batch: 1  # if left out, one for each camera and tile
    # device: 0
    # dla_core: ""
    # optimization_level: ""
    # frame_memory: auto
    # jpeg_decoder: auto
    # allow_build: true
    # model_dir: ~/.cache/tkdnn_ros/models
    # engine_dir: ~/.cache/tkdnn_ros/engines

    # The cameras
    # camera_names: ""  # such as [front, rear]
    # batch_timeout_ms: 5.0
    # max_rate_hz: 0.0
    # max_frame_age_ms: 0.0
    # qos: auto

    # A camera that the node opens itself. With several, set camera.NAME.source
    # source: ""  # such as v4l2:///dev/video0, csi://0 or rtsp://viewer:${PASSWORD}@10.0.0.5/main
    # source_size: ""  # such as 1920x1080
    # source_rate_hz: ""
    # frame_id: ""
    # camera_info_url: ""

    # Tracks, and objects in metres; docs/objects.md explains them
    # track: false
    # locate: "off"  # or depth, cloud or ground
    # depth: ""
    # cloud: ""
    # camera_info: ""
    # depth_info: ""
    # rectified: auto
    # target_frame: odom
    # ground_frame: base_link
    # ground_height: 0.0
    # class_sizes: ""
    # object_lifetime_s: 1.0
    # track_lifetime_s: 3.0

    # A second model on each box
    # reid_model: ""
    # reid_classes: [person]
    # reid_memory_s: 30.0
    # classifier: ""
    # classifier_classes: ""

    # What a planner is told; docs/objects.md explains it
    # required: true
    # obstacle_source: all  # or objects
    # obstacle_min_height: 0.1
    # obstacle_max_height: 2.0
    # obstacle_range_m: none  # 6 for depth, and 40 for a lidar
    # obstacle_horizon_s: 0.0

    # diagnostics_period_s: 1.0
    # autostart: true
