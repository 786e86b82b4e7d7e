"""What `check_device.py` checks and times."""
