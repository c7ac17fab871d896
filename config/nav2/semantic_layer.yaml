# A semantic model's classes as a layer of Nav2's local costmap. Merge this into your Nav2 parameter file.
# It needs the package semantic_segmentation_layer. docs/models.md explains it.
local_costmap:
  local_costmap:
    ros__parameters:
      # Keep your own layers. semantic_layer goes before the inflation layer.
      plugins: [voxel_layer, semantic_layer, inflation_layer]
      semantic_layer:
        plugin: semantic_segmentation_layer::SemanticSegmentationLayer
        observation_sources: front
        front:
          segmentation_topic: /detector/front/classes
          confidence_topic: /detector/front/confidence  # leave it out for a model that has none
          labels_topic: /detector/label_info
          pointcloud_topic: /front/points  # organised, with the image's size and stamp
          max_obstacle_distance: 5.0
          # Put your model's own class names here.
          class_types: [drivable, forbidden]
          drivable:
            classes: [sidewalk]
            base_cost: 0
            max_cost: 0
          forbidden:
            classes: [road, terrain]
            base_cost: 254
            max_cost: 254
