"""The processes of a drill: replicas, and whatever stands in front of them."""
