"""INT8 scales from unlabelled frames, and the layers that must stay in float."""
