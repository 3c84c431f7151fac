"""Loading, inspecting and writing configs."""
