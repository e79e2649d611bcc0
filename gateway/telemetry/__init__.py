"""What the gateway says about itself: metrics, status and logs."""
